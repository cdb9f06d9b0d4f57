//! A wrapper for a reply's body that a proxy passes on.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Frame, SizeHint};

use super::http::BoxError;

/// Passes a body on, and keeps `T` alive until the body has been sent or abandoned.
pub struct Relayed<B, T> {
    body: B,
    failure: Option<BoxError>,
    _held: T,
}

impl<B, T> Relayed<B, T> {
    pub fn new(body: B, held: T) -> Self {
        Self {
            body,
            failure: None,
            _held: held,
        }
    }
}

impl<B: Body<Error: Into<BoxError>> + Unpin, T: Unpin> Body for Relayed<B, T> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        if let Some(failure) = self.failure.take() {
            return Poll::Ready(Some(Err(failure)));
        }
        match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose() {
            Ok(frame) => Poll::Ready(frame.map(Ok)),
            Err(failure) => {
                // hyper discards its buffered output when a body fails. Yield once before returning
                // the error, so that hyper sends that output first.
                self.failure = Some(failure.into());
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
