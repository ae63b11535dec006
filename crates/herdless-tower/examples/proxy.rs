//! Puts the layer in front of any HTTP/1.1 server:
//!
//! ```sh
//! cargo run -p herdless-tower --example proxy -- --listen 127.0.0.1:8080 --origin http://127.0.0.1:3000
//! ```

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::map_request;
use axum::response::{IntoResponse, Response};
use herdless_tower::CacheLayer;
use http::header::CONNECTION;
use http::uri::{Authority, Scheme};
use http::{HeaderMap, StatusCode, Uri, Version};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;

const USAGE: &str = "usage: proxy --listen ADDRESS --origin URL [--capacity BYTES]";

#[derive(Clone)]
struct Origin {
    client: Client<HttpConnector, Body>,
    address: Authority,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run().await else { return ExitCode::SUCCESS };
    eprintln!("{error}\n{USAGE}");
    ExitCode::FAILURE
}

async fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    let listen: SocketAddr = arguments.value_from_str("--listen")?;
    let address = arguments.value_from_fn("--origin", origin_address)?;
    let capacity = arguments.opt_value_from_str("--capacity")?.unwrap_or(256 << 20);
    if let Some(unknown) = arguments.finish().first() {
        return Err(format!("unknown argument {unknown:?}").into());
    }

    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    // Many servers close a connection after 5 idle seconds, and a request that meets that fails.
    let idle = Duration::from_secs(2);
    let client = Client::builder(TokioExecutor::new()).pool_idle_timeout(idle).build(connector);
    let app = Router::new()
        .fallback(forward)
        .layer(CacheLayer::new(capacity))
        // Before the cache, which must see the headers that the origin will see.
        .layer(map_request(async |mut request: Request| {
            remove_hop_by_hop(request.headers_mut());
            request
        }))
        .with_state(Origin { client, address });

    let listener = TcpListener::bind(listen).await?;
    println!("Listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}

fn origin_address(url: &str) -> Result<Authority, &'static str> {
    let is_bare = |url: &Uri| url.scheme() == Some(&Scheme::HTTP) && url.path() == "/";
    let url = url.parse().ok().filter(|url| is_bare(url) && url.query().is_none());
    url.and_then(|url| url.into_parts().authority).ok_or("an origin looks like http://HOST:PORT")
}

/// The `Host` header stays as the client sent it.
async fn forward(State(origin): State<Origin>, mut request: Request) -> Response {
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let url = Uri::builder().scheme(Scheme::HTTP).authority(origin.address).path_and_query(path);
    let Ok(url) = url.build() else { return StatusCode::BAD_REQUEST.into_response() };
    (*request.uri_mut(), *request.version_mut()) = (url, Version::HTTP_11);
    match origin.client.request(request).await {
        Ok(mut response) => {
            remove_hop_by_hop(response.headers_mut());
            *response.version_mut() = Version::HTTP_11;
            response.into_response()
        }
        Err(error) => {
            eprintln!("the origin gave no response: {error:?}");
            StatusCode::BAD_GATEWAY.into_response()
        }
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let lines = headers.get_all(CONNECTION).iter().flat_map(|line| line.to_str());
    let named = lines.collect::<Vec<_>>().join(",");
    let always =
        ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];
    for name in named.split(',').map(str::trim).chain(always) {
        headers.remove(name);
    }
}
