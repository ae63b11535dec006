use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use herdless::{Builder, Clock};
use herdless_tower::{CacheBody, CacheLayer, CacheService, Entry, Key, cache_builder};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower_layer::Layer;
use tower_service::Service;

/// How long each call of the service takes, in tokio's paused time.
pub const CALL: Duration = Duration::from_millis(100);
pub const FRESH: (&str, &str) = ("cache-control", "max-age=60");

pub type Fields<'a> = &'a [(&'a str, &'a str)];
pub type Outcome = Result<Response<Body>, &'static str>;
type Handler = dyn Fn(&Request<Body>, usize) -> Outcome + Send + Sync;

#[derive(Default)]
struct Record {
    requests: Vec<HeaderMap>,
    running: usize,
    most_running: usize,
}

/// Its handler is given the request and the number of the call, from 1.
#[derive(Clone)]
pub struct Origin(Arc<Handler>, Arc<Mutex<Record>>);

impl Service<Request<Body>> for Origin {
    type Response = Response<Body>;
    type Error = &'static str;
    type Future = Pin<Box<dyn Future<Output = Outcome> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self(handler, record) = self.clone();
        let number = {
            let mut record = record.lock().unwrap();
            record.requests.push(request.headers().clone());
            record.running += 1;
            record.most_running = record.most_running.max(record.running);
            record.requests.len()
        };
        Box::pin(async move {
            let slow = request.headers().get("takes").map(|s| s.to_str().unwrap().parse().unwrap());
            sleep(slow.map_or(CALL, Duration::from_secs)).await;
            record.lock().unwrap().running -= 1;
            handler(&request, number)
        })
    }
}

#[derive(Clone)]
pub struct Site {
    pub layer: CacheLayer,
    service: CacheService<Origin>,
    record: Arc<Mutex<Record>>,
}

#[derive(Debug)]
pub struct Got {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Got {
    pub fn header(&self, name: &str) -> &str {
        field(&self.headers, name)
    }
}

pub fn field<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).map_or("", |value| value.to_str().unwrap())
}

pub fn builder() -> Builder<Key, Entry> {
    cache_builder(16 << 20).clock(Clock::tokio())
}

pub fn layer() -> CacheLayer {
    CacheLayer::with_cache(builder().build().unwrap())
}

pub fn respond(status: u16, fields: Fields<'_>, body: impl Into<Body>) -> Outcome {
    let response =
        fields.iter().fold(Response::builder(), |to, (k, v)| to.header(*k, v.as_bytes()));
    Ok(response.status(status).body(body.into()).unwrap())
}

/// For `example.com`, unless the fields have a host.
pub fn request(method: &str, url: &str, fields: Fields<'_>) -> Request<Body> {
    let request = fields.iter().fold(Request::builder(), |to, (k, v)| to.header(*k, *v));
    let mut request = request.method(method).uri(url).body(Body::empty()).unwrap();
    request.headers_mut().entry("host").or_insert("example.com".parse().unwrap());
    request
}

pub async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

impl Site {
    pub fn new(handler: impl Fn(&Request<Body>, usize) -> Outcome + Send + Sync + 'static) -> Self {
        Self::behind(layer(), handler)
    }

    pub fn behind(
        layer: CacheLayer,
        handler: impl Fn(&Request<Body>, usize) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let record = Arc::<Mutex<Record>>::default();
        Self { service: layer.layer(Origin(Arc::new(handler), record.clone())), layer, record }
    }

    /// Answers with these fields, and the number of the call as the body.
    pub fn counting(fields: Fields<'static>) -> Self {
        Self::new(move |_, call| respond(200, fields, call.to_string()))
    }

    pub fn calls(&self) -> usize {
        self.record.lock().unwrap().requests.len()
    }

    pub fn most_running(&self) -> usize {
        self.record.lock().unwrap().most_running
    }

    pub fn last_request(&self) -> HeaderMap {
        self.record.lock().unwrap().requests.last().unwrap().clone()
    }

    pub async fn open(
        &self,
        request: Request<Body>,
    ) -> Result<Response<CacheBody<Body>>, &'static str> {
        let mut service = self.service.clone();
        poll_fn(|context| Service::<Request<Body>>::poll_ready(&mut service, context)).await?;
        service.call(request).await
    }

    pub async fn try_send(&self, request: Request<Body>) -> Result<Got, &'static str> {
        let (head, body) = self.open(request).await?.into_parts();
        let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Ok(Got { status: head.status.as_u16(), headers: head.headers, body })
    }

    pub async fn send(&self, request: Request<Body>) -> Got {
        self.try_send(request).await.unwrap()
    }

    pub async fn get(&self, fields: Fields<'_>) -> Got {
        self.send(request("GET", "/", fields)).await
    }

    pub async fn body_of(&self, url: &str) -> String {
        self.send(request("GET", url, &[])).await.body
    }

    /// Sends requests together, each with its number as the `user` header.
    pub async fn crowd(&self, size: usize, fields: Fields<'_>) -> Vec<Got> {
        let start = |user: usize| {
            let (site, mut request) = (self.clone(), request("GET", "/", fields));
            request.headers_mut().insert("user", user.into());
            tokio::spawn(async move { site.send(request).await })
        };
        let mut replies = Vec::new();
        for task in (0..size).map(start).collect::<Vec<_>>() {
            replies.push(task.await.unwrap());
        }
        replies
    }
}
