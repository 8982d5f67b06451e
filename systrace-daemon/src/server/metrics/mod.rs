//! `--metrics`: `/metrics` for Prometheus, and `/healthz`.

mod families;
mod own_cost;

use std::{io, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use systrace_control::{Reply, Request};
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::server::Backend;

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_CLIENTS: usize = 32;
const MAX_HEAD_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

/// Returns what serves it.
pub fn listen(address: &str, backend: Backend) -> Result<impl Future<Output = ()> + use<>> {
    // Unlike a socket address, this takes an IPv6 one without brackets, as a pod is given it.
    let parts = address
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse::<u16>().ok()?)));
    let listener = parts.ok_or(io::ErrorKind::InvalidInput.into()).and_then(std::net::TcpListener::bind).map_err(|error: io::Error| {
        anyhow!("cannot serve metrics at {address}: {error}. Give --metrics a free address and port, such as 127.0.0.1:9464")
    })?;
    listener.set_nonblocking(true)?;
    crate::logging::log_line(format_args!("metrics at http://{}/metrics", listener.local_addr()?));
    let (listener, places) =
        (TcpListener::from_std(listener)?, Arc::new(Semaphore::new(MAX_CLIENTS)));
    Ok(async move {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let backend = backend.clone();
            tokio::spawn(
                async move { drop((timeout(PATIENCE, answer(stream, backend)).await, place)) },
            );
        }
    })
}

async fn answer(mut stream: TcpStream, backend: Backend) -> Result<()> {
    let request = read_request(&mut stream).await;
    let (status, body) = match request
        .as_ref()
        .map(|(method, path)| (&**method, path.split('?').next()))
    {
        Err(_) => ("400 Bad Request", "that is no HTTP request\n".into()),
        Ok(("GET" | "HEAD", Some("/metrics"))) => match scrape(&backend).await {
            Ok(text) => ("200 OK", text),
            Err(error) => ("503 Service Unavailable", format!("{error:#}\n")),
        },
        Ok(("GET" | "HEAD", Some("/healthz"))) if backend.is_healthy() => ("200 OK", "ok\n".into()),
        Ok(("GET" | "HEAD", Some("/healthz"))) => ("503 Service Unavailable", "stuck\n".into()),
        Ok(("GET" | "HEAD", _)) => ("404 Not Found", "there are /metrics and /healthz\n".into()),
        Ok(_) => ("405 Method Not Allowed", "use GET\n".into()),
    };
    let (length, kind) = (body.len(), "text/plain; version=0.0.4; charset=utf-8");
    let body = if request.is_ok_and(|(method, _)| method == "HEAD") { "" } else { &body };
    let head = format!("Content-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close");
    Ok(stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes()).await?)
}

/// Its method and path.
async fn read_request(stream: &mut TcpStream) -> Result<(String, String)> {
    let (mut bytes, mut length) = (vec![0; MAX_HEAD_BYTES], 0);
    loop {
        let count = stream.read(&mut bytes[length..]).await?;
        ensure!(count > 0, "it is cut short, or too long");
        length += count;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&bytes[..length])?.is_complete() {
            return Ok((
                request.method.unwrap_or_default().into(),
                request.path.unwrap_or_default().into(),
            ));
        }
    }
}

async fn scrape(backend: &Backend) -> Result<String> {
    match tokio::try_join!(backend.answer(Request::Top {}), backend.answer(Request::Status {}))? {
        (Reply::Top(overview), Reply::Status(status)) => {
            families::text(&overview, &status, own_cost::measure())
        }
        _ => bail!("the recorder answered another question"),
    }
}
