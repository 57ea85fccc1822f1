"""Imports `cupti_otel` as Python starts, then gives way to the `sitecustomize` that this one hides.

Any Python may run this file, so it keeps to syntax that Python 2 accepts.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))

if sys.version_info >= (3, 9):
    try:
        __import__("cupti_otel")
    except Exception:
        pass

# Nothing more is needed from the folder, and the next `sitecustomize` must be found instead of this one.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

# Python 2 clears a module's globals with its last reference.
_this = sys.modules.pop(__name__, None)
# If there is no other, this raises the very ImportError that `site` expects and ignores.
__import__("sitecustomize")
