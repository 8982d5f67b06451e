//! `--metrics`: `/metrics` for Prometheus, and `/healthz`.

mod connections;
mod families;

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Result, anyhow};
use hyper::{
    Method, Response, StatusCode, body::Incoming, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

pub use self::{
    connections::{Activity, Connections},
    families::{Families, Family, PLACE_LABELS, places},
};

/// A failed `accept` most likely means that no descriptor is free just now.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 8 << 10;

/// What has metrics.
pub trait Source: Clone + Send + Sync + 'static {
    /// The metrics for a client, as text.
    fn scrape(&self, client: Client) -> impl Future<Output = Result<String>> + Send;

    /// Whether it still does its work.
    fn is_healthy(&self) -> bool;
}

/// The two ends of a client's connection.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    /// The client's own.
    pub from: SocketAddr,
    /// The server's.
    pub to: SocketAddr,
}

/// Binds `address`. Returns the URL of the metrics, and the task that serves them.
pub fn listen<S: Source>(
    address: &str,
    source: S,
) -> Result<(String, impl Future<Output = ()> + use<S>)> {
    // Unlike a socket address, this takes an IPv6 one without brackets, as a pod is given it.
    let parts = address
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse::<u16>().ok()?)));
    let listener = parts.ok_or(io::ErrorKind::InvalidInput.into()).and_then(std::net::TcpListener::bind).map_err(|error: io::Error| {
        anyhow!("cannot serve metrics at {address}: {error}. Give --metrics a free address and port, such as 127.0.0.1:9464")
    })?;
    listener.set_nonblocking(true)?;
    let url = format!("http://{}/metrics", listener.local_addr()?);
    let (listener, mut connections) = (TcpListener::from_std(listener)?, Connections::default());
    Ok((url, async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => connections.add(|it| serve(stream, source.clone(), it)).await,
                Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    }))
}

async fn serve(stream: TcpStream, source: impl Source, activity: Activity) {
    let (Ok(from), Ok(to)) = (stream.peer_addr(), stream.local_addr()) else { return };
    let client = Client { from, to };
    let service = service_fn(|it| activity.while_answering(respond(it, client, &source)));
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_BYTES);
    let _ = timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(stream), service)).await;
}

async fn respond(
    request: hyper::Request<Incoming>,
    client: Client,
    source: &impl Source,
) -> hyper::http::Result<Response<String>> {
    let is_get = matches!(*request.method(), Method::GET | Method::HEAD);
    let (status, body) = match request.uri().path() {
        _ if !is_get => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
        "/metrics" => match source.scrape(client).await {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
        },
        "/healthz" if source.is_healthy() => (StatusCode::OK, "ok\n".into()),
        "/healthz" => (StatusCode::SERVICE_UNAVAILABLE, "stuck\n".into()),
        _ => (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n".into()),
    };
    let content_type = "text/plain; version=0.0.4; charset=utf-8";
    Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body)
}
