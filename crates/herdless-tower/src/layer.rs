//! The layer, its service and their settings.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use herdless::{Builder, Cache};
use http::{HeaderName, Method, Request, Response};
use http_body::Body;
use tokio::sync::oneshot;
use tower_layer::Layer;
use tower_service::Service;

use crate::body::CacheBody;
use crate::entry::Entry;
use crate::exchange::{Exchange, Reply, call};
use crate::key::Key;
use crate::purge::{Change, UrlError, purge_url};
use crate::reply::with_status;
use crate::settings::Settings;

/// Longer settings count as this, so that adding one to a time cannot overflow.
const FOR_EVER: Duration = Duration::from_secs(1 << 31);

/// The settings of an underlying cache that holds `capacity` bytes of responses, headers and keys
/// included. Build it, and give it to [`CacheLayer::with_cache`].
///
/// Each response brings its own TTL, so [`Builder::ttl`] has no effect. The stale windows apply to
/// responses that neither name their own nor forbid them. [`Builder::congestion_control`] is off,
/// since a service's routes may have unrelated backends.
pub fn cache_builder(capacity: u64) -> Builder<Key, Entry> {
    let weigh = |key: &Key, entry: &Entry| key.bytes() + entry.bytes();
    Cache::builder(capacity)
        .congestion_control(false)
        .weigher(move |key, entry| weigh(key, entry).try_into().unwrap_or(u32::MAX))
}

/// Puts a shared HTTP cache in front of a service. Its clones, and all the services that they make,
/// use the same cache. See the [crate's guide](crate).
#[derive(Clone, Debug)]
pub struct CacheLayer(Arc<Settings>);

impl CacheLayer {
    /// A layer that stores up to `capacity` bytes.
    pub fn new(capacity: u64) -> Self {
        Self::with_cache(cache_builder(capacity).build().expect("the default settings are valid"))
    }

    /// A layer on a cache from [`cache_builder`].
    pub fn with_cache(cache: Cache<Key, Entry>) -> Self {
        Self(Arc::new(Settings::new(cache)))
    }

    /// The longest body that is stored. Longer ones pass through. Default 8 MiB.
    #[must_use]
    pub fn max_body(mut self, bytes: usize) -> Self {
        Arc::make_mut(&mut self.0).max_body = bytes;
        self
    }

    /// How long a body of unknown length may take to end, if it is to be stored. Default 1 s.
    ///
    /// Its own client gets each part at once. Other requests for the URL wait up to this long, and
    /// then call the service themselves. A body of known length may take 30 s.
    #[must_use]
    pub fn stream_wait(mut self, wait: Duration) -> Self {
        Arc::make_mut(&mut self.0).stream_wait = wait.min(FOR_EVER);
        self
    }

    /// Shares responses that state no lifetime for this long, if their status is one that HTTP lets
    /// a cache store unasked, such as 200 or 404. By default they are not shared.
    ///
    /// The rules for `private`, cookies and credentials still hold.
    #[must_use]
    pub fn default_ttl(mut self, ttl: Duration) -> Self {
        Arc::make_mut(&mut self.0).default_ttl = Some(ttl.min(FOR_EVER));
        self
    }

    /// Treats requests with this header as having credentials, like those with `Authorization`,
    /// `Cookie`, `Proxy-Authorization` or `X-Api-Key`.
    #[must_use]
    pub fn credential_header(mut self, name: HeaderName) -> Self {
        Arc::make_mut(&mut self.0).credential_headers.push(name);
        self
    }

    /// Whether a request's `no-cache`, `no-store`, `max-age` and `min-fresh` are obeyed. Default
    /// true. With false, clients cannot use them to get past a stored response.
    #[must_use]
    pub fn let_clients_reload(mut self, allow: bool) -> Self {
        Arc::make_mut(&mut self.0).lets_clients_reload = allow;
        self
    }

    /// The underlying cache, for its statistics, its snapshots and
    /// [`invalidate_all`](Cache::invalidate_all).
    pub fn cache(&self) -> &Cache<Key, Entry> {
        &self.0.cache
    }

    /// Removes every variant of a URL, for either scheme. A response that is being fetched is not
    /// stored.
    ///
    /// # Errors
    /// If `url` is not a whole URL, such as `http://example.com/news?page=2`.
    pub fn purge_url(&self, url: &str) -> Result<(), UrlError> {
        purge_url(self.cache(), url)
    }

    /// Removes every response that lists `tag` in its `Cache-Tag` or `Surrogate-Key` header. Commas
    /// or spaces separate the tags there.
    pub fn purge_tag(&self, tag: &str) {
        self.cache().invalidate_tag(tag);
    }
}

impl<S> Layer<S> for CacheLayer {
    type Service = CacheService<S>;

    fn layer(&self, inner: S) -> CacheService<S> {
        CacheService { inner, settings: self.0.clone() }
    }
}

/// A service behind a [`CacheLayer`].
///
/// It is always ready, so that hits are served while the inner service is busy. A request that
/// needs the inner service waits for a clone of it to be ready.
#[derive(Clone, Debug)]
pub struct CacheService<S> {
    inner: S,
    settings: Arc<Settings>,
}

impl<S, Q, B> Service<Request<Q>> for CacheService<S>
where
    S: Service<Request<Q>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    Q: Body + Send + 'static,
    B: Body<Data = Bytes> + Send + 'static,
    B::Error: Send,
{
    type Response = Response<CacheBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<B, S::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Q>) -> Self::Future {
        let (mut inner, settings) = (self.inner.clone(), self.settings.clone());
        if matches!(*request.method(), Method::GET | Method::HEAD) {
            let (sender, early) = oneshot::channel();
            let mut exchange = Exchange::new(inner, request, &settings, sender);
            let work = Box::pin(async move { exchange.answer(settings).await });
            return ResponseFuture { work: Some(work), early: Some(early) };
        }
        let work = Box::pin(async move {
            let (head, body) = request.into_parts();
            let change = (!head.method.is_safe()).then(|| Change::begin(&settings.cache, &head));
            let response = call(&mut inner, Request::from_parts(head, body)).await?;
            change.into_iter().for_each(|change| change.end(&response));
            Ok(with_status(response.map(CacheBody::passed), "fwd=method"))
        });
        ResponseFuture { work: Some(work), early: None }
    }
}

type Work<B, E> = Pin<Box<dyn Future<Output = Reply<B, E>> + Send>>;

/// The future of a [`CacheService`]'s response.
///
/// The inner service runs within it, and is cancelled with it. Only what is left once the response
/// has been given, which is a refresh or the copying of a body, goes on in a tokio task.
#[must_use = "a future does nothing until it is polled"]
pub struct ResponseFuture<B: Body, E> {
    work: Option<Work<B, E>>,
    /// Only `work` sends to it, so it needs no waker.
    early: Option<oneshot::Receiver<Response<CacheBody<B>>>>,
}

impl<B: Body + 'static, E: 'static> Future for ResponseFuture<B, E> {
    type Output = Result<Response<CacheBody<B>>, E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let polled = self.work.as_mut().expect("polled after its end").as_mut().poll(context);
        let Some(response) = self.early.as_mut().and_then(|early| early.try_recv().ok()) else {
            return polled;
        };
        if let Some(rest) = self.work.take().filter(|_| polled.is_pending()) {
            tokio::spawn(async move { drop(rest.await) });
        }
        Poll::Ready(Ok(response))
    }
}

impl<B: Body, E> fmt::Debug for ResponseFuture<B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
