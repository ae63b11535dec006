//! The server that `scripts/bench.py` measures: one handler, bare at `/bare` and behind the layer
//! at `/layer`.

use axum::Router;
use axum::routing::get;
use herdless_tower::CacheLayer;
use http::HeaderValue;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use tokio::net::TcpListener;

static PAGE: [u8; 1024] = [b'x'; 1024];

/// One thread, so that wrk can have a core of its own.
#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let page = get(async || {
        let headers = [
            (CONTENT_TYPE, HeaderValue::from_static("text/plain")),
            (CACHE_CONTROL, HeaderValue::from_static("max-age=3600")),
        ];
        (headers, &PAGE[..])
    });
    let app = Router::new()
        .route("/layer", page.clone())
        .layer(CacheLayer::new(64 << 20))
        .route("/bare", page);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("Listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app).await
}
