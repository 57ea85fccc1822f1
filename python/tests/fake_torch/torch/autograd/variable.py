import ctypes
import threading

PR_SET_NAME = 15


class ImperativeEngine:
    def run_backward(self, work, *, then_raise=None):
        """Like the real one, it runs the work on a thread of its own and waits."""

        def on_autograd_thread():
            ctypes.CDLL(None).prctl(PR_SET_NAME, b"pt_autograd_0")
            work()

        thread = threading.Thread(target=on_autograd_thread)
        thread.start()
        thread.join()
        if then_raise:
            raise then_raise
        return "gradients"


class Variable:
    _execution_engine = ImperativeEngine()
