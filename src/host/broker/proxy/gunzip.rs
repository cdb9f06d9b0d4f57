//! Decompresses a gzip body as it streams.

use std::io::Write;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};

use crate::protocol::http::{Body, BoxError};

struct Gunzip {
    /// `None` after the compressed body has ended.
    source: Option<Body>,
    /// Compressed bytes that the decoder has not taken yet. One `write` takes only enough to fill
    /// the decoder's buffer, so memory is bounded at any compression ratio.
    unread: Bytes,
    decoder: MultiGzDecoder<Vec<u8>>,
}

/// Returns the decompressed body, which ends in an error if the stream is damaged or truncated.
pub fn gunzip(body: Body) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Gunzip {
        source: Some(body),
        unread: Bytes::new(),
        decoder: MultiGzDecoder::new(Vec::new()),
    }
    .boxed_unsync()
}

impl hyper::body::Body for Gunzip {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self {
            source,
            unread,
            decoder,
        } = self.get_mut();
        while let Some(body) = source {
            if !unread.is_empty() {
                let taken = decoder.write(unread)?;
                if taken == 0 {
                    return Poll::Ready(Some(Err("the gzip stream is damaged".into())));
                }
                unread.advance(taken);
                decoder.flush()?;
            } else if let Some(frame) = ready!(Pin::new(body).poll_frame(cx)) {
                *unread = frame?.into_data().unwrap_or_default();
            } else {
                *source = None;
                decoder.try_finish()?;
            }
            let text = std::mem::take(decoder.get_mut());
            if !text.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(text.into()))));
            }
        }
        Poll::Ready(None)
    }
}
