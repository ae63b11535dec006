//! One GET or HEAD request, from its lookup to its reply.
//!
//! A response reaches its own client through [`Exchange::own`] or [`Exchange::early`], and never
//! through the underlying cache. That is given only what [`judge`] allows to be shared, so no fault
//! in the sharing of loads can give a private response away.

use std::future::poll_fn;
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use herdless::{Item, LoadError, LoadOptions, Previous, Source};
use http::header::{self, CONTENT_LENGTH, DATE, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH};
use http::{HeaderMap, Method, Request, Response, StatusCode, request, response};
use http_body::Body;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use tower_service::Service;

use crate::body::{CacheBody, Recorder};
use crate::entry::{Entry, SIGNPOST_TTL, Stored};
use crate::fields::{date_value, only};
use crate::key::Key;
use crate::policy::{Terms, judge};
use crate::reply::{fit, from_stored, refusal, stale_hit, with_status};
use crate::request::Wishes;
use crate::settings::Settings;

/// A lookup takes two steps with `Vary`, and one more each time that a URL's `Vary` has changed.
const MOST_LOOKUPS: usize = 8;
/// The limit on work that no client may be there to cancel: a refresh, or copying a body.
const UNATTENDED_LIMIT: Duration = Duration::from_secs(30);

pub(crate) type Reply<B, E> = Result<Response<CacheBody<B>>, E>;

/// Tells the underlying cache to keep the old response, and to serve it if it may.
struct ServiceFailed;

pub(crate) async fn call<S: Service<R>, R>(
    service: &mut S,
    request: R,
) -> Result<S::Response, S::Error> {
    poll_fn(|context| service.poll_ready(context)).await?;
    service.call(request).await
}

pub(crate) struct Exchange<S: Service<Request<Q>>, Q, B: Body> {
    service: S,
    head: request::Parts,
    /// `None` once the request has gone to the service.
    body: Option<Q>,
    wishes: Wishes,
    /// The reply from this request's own call of the service. It is boxed, as is the future of
    /// `forward`, because every hit allocates and moves all that is not.
    own: Option<Box<Reply<B, S::Error>>>,
    /// Replies before the load has ended, which then goes on in the background.
    early: Option<oneshot::Sender<Response<CacheBody<B>>>>,
}

impl<S, Q, B> Exchange<S, Q, B>
where
    S: Service<Request<Q>, Response = Response<B>>,
    Q: Body,
    B: Body<Data = Bytes>,
{
    pub fn new(
        service: S,
        request: Request<Q>,
        settings: &Settings,
        early: oneshot::Sender<Response<CacheBody<B>>>,
    ) -> Self {
        let (head, body) = request.into_parts();
        let wishes = Wishes::of(&head, settings);
        Self { service, head, body: Some(body), wishes, own: None, early: Some(early) }
    }

    /// Its result means nothing if there was an early reply.
    pub async fn answer(&mut self, settings: Arc<Settings>) -> Reply<B, S::Error> {
        let (settings, wishes) = (&*settings, self.wishes);
        let key = self.body.as_ref().and_then(|body| wishes.key(&self.head, body));
        let Some(mut key) = key else {
            return Box::pin(self.forward(settings, "fwd=bypass")).await;
        };
        let mut options = wishes.options();

        for _ in 0..MOST_LOOKUPS {
            if (wishes.is_partial || wishes.only_if_cached) && !settings.cache.contains_key(&key) {
                break;
            }
            let (this, wanted) = (&mut *self, &key);
            let lookup = settings.cache.get_or_load_with_async(&key, options, move |previous| {
                this.load(settings, wanted, previous)
            });
            let result = lookup.await;
            let has_called = self.body.is_none();
            let served = match result {
                Ok(served) if !has_called || served.source != Source::Loaded => served,
                Err(LoadError::Overloaded) if !has_called => return Ok(overloaded()),
                // Another request's failure or slowness may be its own, so this one tries too.
                _ => break,
            };
            let stored = match served.value.select(&self.head.headers) {
                Ok(stored) => stored,
                Err(variant) if variant.is_empty() || has_called => break,
                Err(variant) => {
                    key.narrow(&variant);
                    continue;
                }
            };
            let reply =
                |status| Ok(with_status(from_stored(&self.head, stored, served.age), status));
            match served.source {
                Source::Stale if has_called => return reply(&self.failed_refresh()),
                Source::Stale => return reply(&stale_hit(stored, served.age)),
                // A request for another variant led that load, and asked the service nothing.
                Source::Loaded if served.value.is_passed_over() => {}
                // A response that needs validation answers only the request that validated it.
                _ if !stored.freshness.is_usable_after(served.age) => break,
                Source::Loaded => return reply(&format!("fwd={}; collapsed", miss(&key))),
                _ => match wishes.newer_than(&stored.freshness, served.age) {
                    None => return reply("hit"),
                    Some(_) if wishes.only_if_cached || has_called => break,
                    Some(stricter) => options = stricter,
                },
            }
        }
        match self.own.take() {
            Some(reply) => *reply,
            None => Box::pin(self.forward(settings, "fwd=miss")).await,
        }
    }

    /// The parameters of `Cache-Status` when the old response stands in for this request's own.
    fn failed_refresh(&self) -> String {
        match self.own.as_deref() {
            Some(Ok(own)) => format!("fwd=stale; fwd-status={}", own.status().as_u16()),
            _ => "fwd=stale".into(),
        }
    }

    /// Sends the request on as it is, under the load cap, and shares nothing.
    async fn forward(&mut self, settings: &Settings, status: &str) -> Reply<B, S::Error> {
        let Some(body) = self.body.take() else { return Ok(timed_out()) };
        if self.wishes.only_if_cached {
            return Ok(refusal(StatusCode::GATEWAY_TIMEOUT, "only-if-cached"));
        }
        let (this, key) = (&mut *self, Key::alone());
        let load = move |_| async move {
            let request = this.request(body);
            let result = call(&mut this.service, request).await;
            let reply = result.map(|got| with_status(got.map(CacheBody::passed), status));
            this.own = Some(Box::new(reply));
            Ok::<_, ServiceFailed>(Item::new(Entry::default()).transient())
        };
        let result = settings.cache.get_or_load_with_async(&key, LoadOptions::new(), load).await;
        match (self.own.take(), result) {
            (Some(reply), _) => *reply,
            (None, Err(LoadError::Timeout)) => Ok(timed_out()),
            (None, _) => Ok(overloaded()),
        }
    }

    async fn load(
        &mut self,
        settings: &Settings,
        key: &Key,
        previous: Option<Previous<Entry>>,
    ) -> Result<Item<Entry>, ServiceFailed> {
        let mut old = None;
        if let Some(previous) = &previous {
            let (entry, stored_for) = (previous.value(), previous.age());
            match entry.select(&self.head.headers) {
                Ok(stored) => old = Some((stored, stored_for)),
                Err(_) if entry.is_signpost() && stored_for >= SIGNPOST_TTL => {}
                Err(_) => return Ok(entry.passed_over(stored_for).into_item(key)),
            }
        }
        let Some(body) = self.body.take() else { return Err(ServiceFailed) };
        let request = self.whole_request(body, old.map(|(stored, _)| stored));
        if let Some((stored, stored_for)) = old
            && self.wishes.are_modest()
            && stored.freshness.is_usable_after(stored_for)
        {
            let response = from_stored(&self.head, stored, stored_for);
            self.reply_early(with_status(response, &stale_hit(stored, stored_for)));
        }

        let (old, began) = (old.map(|(stored, _)| stored), Instant::now());
        let limit = if self.early.is_some() { Duration::MAX } else { UNATTENDED_LIMIT };
        let (mut head, body) = match timeout(limit, call(&mut self.service, request)).await {
            Ok(Ok(response)) => response.into_parts(),
            Ok(Err(error)) => {
                self.own = Some(Box::new(Err(error)));
                return if old.is_some() { Err(ServiceFailed) } else { Ok(unshared()) };
            }
            Err(_) => return Err(ServiceFailed),
        };
        let reason = match old {
            Some(_) if self.wishes.are_modest() => "stale",
            Some(_) => "request",
            None => miss(key),
        };
        let status = format!("fwd={reason}; fwd-status={}", head.status.as_u16());
        if old.is_some() && matches!(head.status.as_u16(), 500 | 502..=504) {
            self.keep_own(head, CacheBody::passed(body), &status);
            return Err(ServiceFailed);
        }

        head.headers.entry(DATE).or_insert_with(|| date_value(SystemTime::now()));
        let confirmed = old.filter(|_| head.status == StatusCode::NOT_MODIFIED);
        confirmed.inspect(|stored| complete(&mut head, stored));
        let terms = judge(&head, key.audience, settings.default_ttl, began.elapsed());
        let entry = match (confirmed, terms) {
            (Some(stored), terms) => {
                let body = stored.body.clone();
                let entry = terms.map(|terms| Entry::new(&self.head.headers, &head, body, terms));
                self.keep_own(head, CacheBody::whole(stored.body.clone()), &status);
                entry
            }
            (None, Some(terms)) if may_fit(&head.headers, &body, settings.max_body) => {
                self.record(settings, (head, body), terms, &status).await
            }
            (None, _) => {
                self.keep_own(head, CacheBody::passed(body), &status);
                None
            }
        };
        Ok(entry.map_or_else(unshared, |entry| entry.into_item(key)))
    }

    /// Copies the body. If that has to wait, the client gets the response meanwhile.
    async fn record(
        &mut self,
        settings: &Settings,
        (head, body): (response::Parts, B),
        mut terms: Terms,
        status: &str,
    ) -> Option<Entry> {
        let (began, length) = (Instant::now(), stated_length(&head.headers, &body));
        let wait = if length.is_some() { UNATTENDED_LIMIT } else { settings.stream_wait };
        let (recorder, relayed) = Recorder::new(body);
        let mut recording = pin!(recorder.record(settings.max_body, began + wait));
        let first_try = poll_fn(|context| Poll::Ready(recording.as_mut().poll(context))).await;
        let copy = match first_try {
            Poll::Ready(copy) => {
                let body = copy.clone().map_or(relayed, CacheBody::whole);
                self.keep_own(head.clone(), body, status);
                copy
            }
            Poll::Pending => {
                let response = fit(&self.head, Response::from_parts(head.clone(), relayed));
                self.reply_early(with_status(response, status));
                recording.await
            }
        };
        let copy = copy.filter(|copy| length.is_none_or(|length| length == copy.len() as u64))?;
        terms.freshness.initial_age += Duration::from_secs(began.elapsed().as_secs());
        Some(Entry::new(&self.head.headers, &head, copy, terms))
    }

    fn request(&mut self, body: Q) -> Request<Q> {
        let extensions = take(&mut self.head.extensions);
        let mut request = Request::from_parts(self.head.clone(), body);
        *request.extensions_mut() = extensions;
        request
    }

    /// The request for a response that is of use to everybody, conditional only on the stored one.
    fn whole_request(&mut self, body: Q, old: Option<&Stored>) -> Request<Q> {
        let mut request = self.request(body);
        *request.method_mut() = Method::GET;
        let headers = request.headers_mut();
        for name in [IF_NONE_MATCH, IF_MODIFIED_SINCE, header::IF_RANGE, header::RANGE] {
            headers.remove(name);
        }
        for (validator, condition) in
            [(ETAG, IF_NONE_MATCH), (header::LAST_MODIFIED, IF_MODIFIED_SINCE)]
        {
            if let Some(value) = old.and_then(|stored| stored.headers.get(validator)) {
                headers.insert(condition, value.clone());
            }
        }
        request
    }

    fn keep_own(&mut self, head: response::Parts, body: CacheBody<B>, status: &str) {
        let response = fit(&self.head, Response::from_parts(head, body));
        self.own = Some(Box::new(Ok(with_status(response, status))));
    }

    fn reply_early(&mut self, response: Response<CacheBody<B>>) {
        if let Some(early) = self.early.take() {
            early.send(response).ok();
        }
    }
}

/// Holds nothing of the response, and has the key's other requests call the service side by side.
fn unshared() -> Item<Entry> {
    Item::new(Entry::default()).private()
}

fn miss(key: &Key) -> &'static str {
    if key.is_narrowed() { "vary-miss" } else { "uri-miss" }
}

fn timed_out<B: Body>() -> Response<CacheBody<B>> {
    refusal(StatusCode::GATEWAY_TIMEOUT, "timeout")
}

fn overloaded<B: Body>() -> Response<CacheBody<B>> {
    refusal(StatusCode::SERVICE_UNAVAILABLE, "overloaded")
}

/// Turns a 304 into the whole response that it confirms (RFC 9111, 3.2).
fn complete(head: &mut response::Parts, stored: &Stored) {
    // These describe the stored bytes, which have not changed.
    for name in ["content-encoding", "content-length", "content-md5", "content-range", "etag"] {
        head.headers.remove(name);
    }
    let mut headers = stored.headers.clone();
    headers.extend(take(&mut head.headers));
    (head.status, head.headers) = (stored.status, headers);
}

fn stated_length(headers: &HeaderMap, body: &impl Body) -> Option<u64> {
    body.size_hint().exact().or_else(|| only(headers, CONTENT_LENGTH)?.to_str().ok()?.parse().ok())
}

/// False if the body is known to be too long, or to be a stream of events.
fn may_fit(headers: &HeaderMap, body: &impl Body, limit: usize) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
    stated_length(headers, body).unwrap_or(body.size_hint().lower()) <= limit as u64
        && !kind.starts_with(b"text/event-stream")
}
