//! `--metrics`: `/metrics` for Prometheus, and `/healthz`.

mod families;
mod own_cost;

use std::{io, time::Duration};

use anyhow::{Result, anyhow, bail};
use hyper::{
    Method, Response, StatusCode, body::Incoming, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use systrace_control::{Reply, Request};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use super::{
    ACCEPT_RETRY_DELAY, Backend,
    connections::{Activity, Connections},
};

const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 8 << 10;

/// Binds `address`, and returns the task that serves it.
pub fn listen<B: Backend>(address: &str, backend: B) -> Result<impl Future<Output = ()> + use<B>> {
    // Unlike a socket address, this takes an IPv6 one without brackets, as a pod is given it.
    let parts = address
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse::<u16>().ok()?)));
    let listener = parts.ok_or(io::ErrorKind::InvalidInput.into()).and_then(std::net::TcpListener::bind).map_err(|error: io::Error| {
        anyhow!("cannot serve metrics at {address}: {error}. Give --metrics a free address and port, such as 127.0.0.1:9464")
    })?;
    listener.set_nonblocking(true)?;
    crate::logging::log_line(format_args!("metrics at http://{}/metrics", listener.local_addr()?));
    let (listener, mut connections) = (TcpListener::from_std(listener)?, Connections::default());
    Ok(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => connections.add(|it| serve(stream, backend.clone(), it)).await,
                Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    })
}

async fn serve(stream: TcpStream, backend: impl Backend, activity: Activity) {
    let service = service_fn(|request| activity.while_answering(respond(request, &backend)));
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_BYTES);
    let _ = timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(stream), service)).await;
}

async fn respond(
    request: hyper::Request<Incoming>,
    backend: &impl Backend,
) -> hyper::http::Result<Response<String>> {
    let is_get = matches!(*request.method(), Method::GET | Method::HEAD);
    let (status, body) = match request.uri().path() {
        _ if !is_get => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
        "/metrics" => match scrape(backend).await {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
        },
        "/healthz" if backend.is_healthy() => (StatusCode::OK, "ok\n".into()),
        "/healthz" => (StatusCode::SERVICE_UNAVAILABLE, "stuck\n".into()),
        _ => (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n".into()),
    };
    let content_type = "text/plain; version=0.0.4; charset=utf-8";
    Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body)
}

async fn scrape(backend: &impl Backend) -> Result<String> {
    match tokio::join!(backend.answer(Request::Top {}), backend.answer(Request::Status {})) {
        (Reply::Top(overview), Reply::Status(status)) => {
            families::text(&overview, &status, own_cost::measure())
        }
        (Reply::Error(reason), _) | (_, Reply::Error(reason)) => bail!(reason),
        _ => bail!("the recorder sent an unexpected reply"),
    }
}
