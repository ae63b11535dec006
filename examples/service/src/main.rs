//! An HTTP service that caches product pages from PostgreSQL. See `docs/service.md`.

mod catalog;
mod database;
mod limit;
mod pages;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use herdless::Clock;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::catalog::{Catalog, Mode};
use crate::database::Database;
use crate::limit::RateLimit;

const USAGE: &str = "usage: herdless-service --database URL [--listen ADDRESS:PORT] \
                     [--ttl SECONDS] [--cache herdless|look-aside|off] \
                     [--renames-per-minute COUNT] [--snapshot FILE]";

/// How long a shutdown waits for requests that are under way.
const GRACE: Duration = Duration::from_secs(10);

const LOAD_TIME_BUCKETS: [f64; 8] = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut args = pico_args::Arguments::from_env();
    if args.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    let database = args.value_from_str("--database").context(USAGE)?;
    let listen = args.opt_value_from_str("--listen").context(USAGE)?;
    let ttl = args.opt_value_from_str("--ttl").context(USAGE)?.unwrap_or(60);
    let mode = args.opt_value_from_str("--cache").context(USAGE)?.unwrap_or(Mode::Herdless);
    let renames = args.opt_value_from_str("--renames-per-minute").context(USAGE)?;
    let snapshot: Option<PathBuf> = args.opt_value_from_str("--snapshot").context(USAGE)?;
    let unknown = args.finish();
    ensure!(unknown.is_empty(), "unknown arguments {unknown:?}\n{USAGE}");

    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    // Before the cache, which registers its metrics as it is built.
    let metrics = install_prometheus()?;
    let catalog = Catalog::new(Database::new(database)?, Duration::from_secs(ttl), mode)?;
    let limit = renames.map(|most| RateLimit::per_minute(most, Clock::coarse())).transpose()?;
    let routes = Router::new()
        .route("/products/{id}", get(show))
        .route("/products/{id}/name", put(rename).with_state((catalog.clone(), limit)))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(catalog.clone());

    let listen = listen.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, 3000)));
    let listener =
        TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    let stop_signal = stop_signal()?;
    if let Some(path) = snapshot.clone() {
        catalog.restore(path).await?;
    }
    println!("listening on http://{}", listener.local_addr()?);
    let (stop, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, routes).with_graceful_shutdown(async { _ = stopped.await });
    let server = tokio::spawn(server.into_future());

    stop_signal.await;
    drop(stop);
    // Finish the requests before shutting the cache down, since they may still need loads.
    match timeout(GRACE, server).await {
        Ok(served) => served??,
        Err(_) => tracing::warn!("some requests did not finish in time"),
    }
    println!("stopped after {} loads", catalog.shut_down().await);
    if let Some(path) = snapshot {
        catalog.save(path).await?;
    }
    Ok(())
}

/// Ends at Ctrl-C, or at the SIGTERM of a service manager.
#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> std::io::Result<impl Future> {
    Ok(tokio::signal::ctrl_c())
}

fn install_prometheus() -> anyhow::Result<PrometheusHandle> {
    let handle = PrometheusBuilder::new().set_buckets(&LOAD_TIME_BUCKETS)?.install_recorder()?;
    let for_upkeep = handle.clone();
    // If nobody reads /metrics, the recorder would otherwise keep every load time.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            for_upkeep.run_upkeep();
        }
    });
    Ok(handle)
}

async fn show(State(catalog): State<Catalog>, Path(id): Path<i64>) -> Response {
    match catalog.page(id).await {
        Ok((Some(page), status)) => {
            ([("cache-status", status), ("content-type", "application/json")], page).into_response()
        }
        Ok((None, status)) => (StatusCode::NOT_FOUND, [("cache-status", status)]).into_response(),
        Err(error) => unavailable(&error),
    }
}

async fn rename(
    State((catalog, limit)): State<(Catalog, Option<RateLimit>)>,
    Path(id): Path<i64>,
    name: String,
) -> Response {
    if !(1..=200).contains(&name.chars().count()) || name.contains('\0') {
        let rule = "a name has 1 to 200 characters, and no NUL\n";
        return (StatusCode::BAD_REQUEST, rule).into_response();
    }
    if limit.is_some_and(|limit| !limit.allows(id)) {
        return (StatusCode::TOO_MANY_REQUESTS, "this product is renamed too often\n")
            .into_response();
    }
    match catalog.rename(id, name).await {
        Ok(true) => StatusCode::NO_CONTENT.into_response(),
        Ok(false) => StatusCode::NOT_FOUND.into_response(),
        Err(error) => unavailable(&error),
    }
}

fn unavailable(error: &anyhow::Error) -> Response {
    tracing::error!("request failed: {error:#}");
    (StatusCode::SERVICE_UNAVAILABLE, "the database is unavailable\n").into_response()
}
