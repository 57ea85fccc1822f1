//! Lets gRPC's Python and C++ clients in over a Unix socket.
//!
//! They send the socket's path as the authority, with `%2F` for each slash, and hyper resets a call whose authority has
//! a `%`. They send it as plain text in their first write, and we have no use for it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};

pub struct WithoutEscapedSlashes<Reader>(pub Reader);

impl<Reader: AsyncRead + Unpin> AsyncRead for WithoutEscapedSlashes<Reader> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        let read = &mut buffer.filled_mut()[before..];
        for at in 0..read.len() {
            if read[at..].starts_with(b"%2F") {
                read[at] = b'-';
            }
        }
        Poll::Ready(Ok(()))
    }
}
