//! Response bodies, and copying one without holding it up.

use std::fmt;
use std::future::poll_fn;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout_at};

/// The body of a [`CacheService`](crate::CacheService)'s response: stored bytes, or the inner
/// service's body `B` with its errors and trailers.
pub struct CacheBody<B: Body>(Source<B>);

enum Source<B: Body> {
    Whole(Bytes),
    /// Of a 304 or a HEAD. It states no length, or axum would add `Content-Length: 0`.
    Omitted,
    Service(Pin<Box<B>>),
    /// What a [`Recorder`] reads.
    Relayed(UnboundedReceiver<Piece<B>>),
}

enum Piece<B: Body> {
    Frame(Result<Frame<Bytes>, B::Error>),
    /// The recorder has stopped, and this is what it left.
    Rest(Source<B>),
}

impl<B: Body> CacheBody<B> {
    pub(crate) fn whole(bytes: Bytes) -> Self {
        Self(Source::Whole(bytes))
    }

    pub(crate) fn omitted() -> Self {
        Self(Source::Omitted)
    }

    pub(crate) fn passed(body: B) -> Self {
        Self(Source::Service(Box::pin(body)))
    }

    pub(crate) fn as_whole(&self) -> Option<&Bytes> {
        if let Source::Whole(bytes) = &self.0 { Some(bytes) } else { None }
    }
}

/// An empty body.
impl<B: Body> Default for CacheBody<B> {
    fn default() -> Self {
        Self::whole(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for CacheBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        loop {
            return match &mut self.0 {
                Source::Omitted => Poll::Ready(None),
                Source::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
                Source::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(take(bytes))))),
                Source::Service(body) => body.as_mut().poll_frame(context),
                Source::Relayed(pieces) => match ready!(pieces.poll_recv(context)) {
                    Some(Piece::Frame(frame)) => Poll::Ready(Some(frame)),
                    Some(Piece::Rest(rest)) => {
                        self.0 = rest;
                        continue;
                    }
                    // No `B::Error` can be made here, and a clean end would hide the loss.
                    None => panic!("the task that read this response body panicked"),
                },
            };
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Source::Whole(bytes) => bytes.is_empty(),
            Source::Service(body) => body.is_end_stream(),
            Source::Omitted => true,
            Source::Relayed(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::Service(body) => body.size_hint(),
            Source::Omitted | Source::Relayed(_) => SizeHint::new(),
        }
    }
}

impl<B: Body> fmt::Debug for CacheBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBody").finish_non_exhaustive()
    }
}

/// Reads a body at the service's pace, and passes each frame on at once. So a slow client does not
/// hold up the requests that wait for the copy.
pub(crate) struct Recorder<B: Body> {
    unread: CacheBody<B>,
    /// The limit on the copy bounds it.
    relay: UnboundedSender<Piece<B>>,
}

impl<B: Body<Data = Bytes>> Recorder<B> {
    /// Also returns the body for the client.
    pub fn new(body: B) -> (Self, CacheBody<B>) {
        let (relay, pieces) = unbounded_channel();
        (Self { unread: CacheBody::passed(body), relay }, CacheBody(Source::Relayed(pieces)))
    }

    /// The whole body, unless it fails, has trailers, or passes the limit or the deadline. The
    /// client then reads the rest for itself.
    pub async fn record(mut self, limit: usize, deadline: Instant) -> Option<Bytes> {
        let mut copy = Vec::new();
        let is_whole = timeout_at(deadline, self.copy_into(&mut copy, limit)).await == Ok(true);
        if is_whole {
            self.unread = CacheBody::default();
        }
        is_whole.then(|| copy.into_boxed_slice().into())
    }

    async fn copy_into(&mut self, copy: &mut Vec<u8>, limit: usize) -> bool {
        while let Some(frame) =
            poll_fn(|context| Pin::new(&mut self.unread).poll_frame(context)).await
        {
            let data = frame.as_ref().ok().and_then(Frame::data_ref);
            let fitting = data.filter(|data| data.len() <= limit - copy.len());
            let is_copied = fitting.map(|data| copy.extend_from_slice(data)).is_some();
            // The client may have left.
            self.relay.send(Piece::Frame(frame)).ok();
            if !is_copied {
                return false;
            }
            // A body that is always ready would otherwise keep its thread, and miss the deadline.
            tokio::task::consume_budget().await;
        }
        true
    }
}

impl<B: Body> Drop for Recorder<B> {
    fn drop(&mut self) {
        // A body that has panicked might end as if it were whole.
        if !std::thread::panicking() {
            self.relay.send(Piece::Rest(take(&mut self.unread).0)).ok();
        }
    }
}
