//! The protocol of openEuler sysTrace's client, and its plugins' names in our own protocol.

use serde::Deserialize;
use serde_json::Value;
use systrace_control::{Reply, Request, Settings, Status, normalize_keys};
use systrace_recording::Printable;
use tokio::{io::AsyncReadExt as _, net::UnixStream};

use super::Backend;
use crate::{
    logging::log_line,
    sys_trace::{Plan, Plugin},
};

pub const FAILURE: &str = "ACK_FAIL";
const MAX_MESSAGE_BYTES: u64 = 1023;

/// What sysTrace's client sends.
#[derive(Deserialize)]
struct Message {
    action: String,
    path: String,
    #[serde(default)]
    params: serde_json::Map<String, Value>,
}

/// sysTrace's client sends to every socket in /tmp that is named like this.
pub fn socket_name() -> String {
    format!("sysTrace_{}.sock", std::process::id())
}

/// Answers as `backend` does, but also knows the plugins by name.
pub async fn answer(backend: &impl Backend, mut request: Request) -> Reply {
    let (name, settings) = match &mut request {
        Request::Enable { collector, settings } => {
            *settings = normalize_keys(std::mem::take(settings));
            (collector, Some(settings.clone()))
        }
        Request::Disable { collector } => (collector, None),
        _ => return backend.answer(request).await,
    };
    let Some(plugin) = find_plugin(backend, name.trim()).await else {
        return backend.answer(request).await;
    };
    let Plan { requests, remarks } = match settings.map(|settings| plugin.enable(settings)) {
        None => plugin.disable(),
        Some(Ok(plan)) => plan,
        Some(Err(error)) => return Reply::Error(format!("{error:#}")),
    };
    let (mut done, mut refusals) = (Vec::new(), Vec::new());
    for request in requests {
        match backend.answer(request).await {
            Reply::Done(sentences) => done.extend(sentences),
            // An error means that nothing has changed.
            Reply::Error(reason) if done.is_empty() => return Reply::Error(reason),
            Reply::Error(reason) => refusals.push(reason),
            _ => {}
        }
    }
    Reply::Done([done, refusals, remarks].concat())
}

/// A plugin's exact name means the plugin. In any other letter case, a collector of that name wins.
async fn find_plugin(backend: &impl Backend, name: &str) -> Option<Plugin> {
    if let Some(plugin) = Plugin::named(name) {
        return Some(plugin);
    }
    let plugin = Plugin::named_ignoring_case(name)?;
    let Reply::Status(Status { collectors, .. }) = backend.answer(Request::Status {}).await else {
        return None;
    };
    let is_taken = collectors.iter().any(|it| it.name.eq_ignore_ascii_case(name));
    (!is_taken && !collectors.is_empty()).then_some(plugin)
}

/// There is no framing, and the client keeps its end open. So this reads until the JSON is whole.
pub async fn read(stream: &mut UnixStream) -> Vec<u8> {
    let (mut bytes, mut stream) = (Vec::new(), stream.take(MAX_MESSAGE_BYTES));
    while stream.read_buf(&mut bytes).await.is_ok_and(|count| count > 0)
        && serde_json::from_slice::<Value>(&bytes).is_err_and(|error| error.is_eof())
    {}
    bytes
}

/// Returns the one word that the client gets, and logs the reasons.
pub async fn acknowledge(backend: &impl Backend, bytes: &[u8]) -> &'static str {
    let request = match parse(bytes) {
        Ok(request) => request,
        Err(word) => return word,
    };
    let (word, reasons) = match answer(backend, request).await {
        Reply::Done(sentences) => ("ACK_OK", sentences.join("; ")),
        Reply::Error(reason) => (FAILURE, reason),
        _ => (FAILURE, String::new()),
    };
    log_line(format_args!("sysTrace_cli got {word}: {}", Printable(&reasons)));
    word
}

fn parse(bytes: &[u8]) -> Result<Request, &'static str> {
    let mut messages = serde_json::Deserializer::from_slice(bytes).into_iter();
    let Some(Ok(Message { action, path, params })) = messages.next() else {
        return Err("ACK_JSON_ERR");
    };
    Plugin::named(&path).ok_or("ACK_NOT_FOUND")?;
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let settings: Settings = params.into_iter().map(|(key, value)| (key, text(value))).collect();
    match &*action.to_lowercase() {
        "enable" => Ok(Request::Enable { collector: path, settings }),
        "disable" => Ok(Request::Disable { collector: path }),
        _ => Err("ACK_UNKNOWN_ACTION"),
    }
}
