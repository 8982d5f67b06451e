//! One prefix of a bucket, with errors in words.

use std::{
    env,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, Result, ensure};
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use object_store::{
    ClientConfigKey, ObjectStoreExt as _, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    list::{PaginatedListOptions, PaginatedListStore as _},
    path::Path,
};
use tokio::runtime::{self, Runtime};

use super::SCHEME;

const KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
const BAD_CREDENTIALS: [&str; 4] =
    ["InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken"];
const RETRIES: usize = 4;
const REQUESTS_AT_ONCE: usize = 16;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "For s3://, with $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY")]
pub struct Access {
    /// The store's address, such as http://127.0.0.1:8333 [default: $AWS_ENDPOINT_URL, or Amazon's]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// Without those keys, ask the cloud's metadata service or token service for some
    #[arg(long)]
    cloud_credentials: bool,
}

#[derive(Clone, Debug)]
pub struct Bucket {
    store: AmazonS3,
    runtime: Arc<Runtime>,
    pub name: String,
    /// With no slash at either end.
    pub prefix: String,
    endpoint: String,
}

/// A key, as a listing gives it.
#[derive(Clone, Debug)]
pub struct Object {
    pub key: String,
    pub size: u64,
    pub modified: SystemTime,
}

/// Why a request failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: String,
    /// To try again will not help.
    pub is_permanent: bool,
}

impl Bucket {
    /// It makes no request yet.
    pub fn at(url: &str, access: &Access) -> Result<Self> {
        let rest =
            url.strip_prefix(SCHEME).filter(|rest| !rest.starts_with('/') && !rest.is_empty());
        let rest =
            rest.with_context(|| format!("`{url}` names no bucket. Write s3://BUCKET/PREFIX"))?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        ensure!(name.chars().all(is_plain), "`{name}` is no name for a bucket. Check the URL");

        let variable =
            |name: &str| Some(env::var(name).ok()?.trim().to_owned()).filter(|it| !it.is_empty());
        let retry =
            RetryConfig { max_retries: RETRIES, retry_timeout: REQUEST_TIMEOUT, ..<_>::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry);
        match KEYS.map(variable) {
            [Some(id), Some(secret)] => {
                builder = builder.with_access_key_id(id).with_secret_access_key(secret)
            }
            _ => ensure!(
                access.cloud_credentials,
                "{url} needs credentials. Set {} and {}, or give --cloud-credentials to ask the \
                 cloud's metadata service",
                KEYS[0],
                KEYS[1]
            ),
        }
        let endpoint = access.endpoint.clone().or_else(|| ENDPOINTS.into_iter().find_map(variable));
        if let Some(endpoint) = &endpoint {
            let is_valid = reqwest::Url::parse(endpoint)
                .is_ok_and(|it| ["http", "https"].contains(&it.scheme()));
            ensure!(is_valid, "`{endpoint}` is no endpoint. Write one like https://HOST:PORT");
            builder = builder
                .with_config(AmazonS3ConfigKey::S3Endpoint, endpoint.trim_end_matches('/'))
                .with_allow_http(endpoint.starts_with("http://"));
        }
        let timeout = humantime::format_duration(REQUEST_TIMEOUT).to_string();
        builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout);
        // For a second bucket, the provider is installed already.
        #[expect(
            deprecated,
            reason = "the other provider is slow to build, and needs more than cargo"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self {
            store: builder.build().context("cannot set up for S3. Check the AWS_ variables")?,
            runtime: runtime.into(),
            name: name.into(),
            prefix: prefix.trim_matches('/').into(),
            endpoint: endpoint.unwrap_or_else(|| "Amazon S3".into()),
        })
    }

    pub fn url(&self, key: &str) -> String {
        format!("{SCHEME}{}/{key}", self.name)
    }

    /// The key of `path` under the prefix.
    pub fn key(&self, path: &str) -> String {
        format!("{}/{path}", self.prefix).trim_start_matches('/').into()
    }

    /// The inverse of [`Self::url`].
    pub fn key_at(&self, url: &std::path::Path) -> String {
        url.strip_prefix(self.url("")).unwrap_or(url).to_string_lossy().into()
    }

    /// Fails if the settings are wrong. An outage may pass, and is no failure.
    pub fn check_settings(&self) -> Result<(), Failure> {
        let options = PaginatedListOptions { max_keys: Some(1), ..<_>::default() };
        match self.request(self.store.list_paginated(Some(&self.key("")), options)) {
            Err(failure) if failure.is_permanent => Err(failure),
            _ => Ok(()),
        }
    }

    /// The keys that begin with `start`, and sort after `after`.
    pub fn list(&self, start: &str, after: Option<String>) -> Result<Vec<Object>, Failure> {
        Ok(self.list_pages(start, PaginatedListOptions { offset: after, ..<_>::default() })?.0)
    }

    /// The objects and the folders that are directly in `folder`.
    pub fn list_folder(&self, folder: &str) -> Result<(Vec<Object>, Vec<String>), Failure> {
        let options = PaginatedListOptions { delimiter: Some("/".into()), ..<_>::default() };
        self.list_pages(
            format!("{}/", folder.trim_end_matches('/')).trim_start_matches('/'),
            options,
        )
    }

    /// These bytes of these keys.
    pub fn get(&self, parts: &[(String, Range<u64>)]) -> Result<Vec<Vec<u8>>, Failure> {
        let get = async |(key, bytes): (String, Range<u64>)| {
            Ok(self.store.get_range(&Path::parse(key)?, bytes).await?.into())
        };
        self.request(stream::iter(parts.to_vec()).map(get).buffered(REQUESTS_AT_ONCE).try_collect())
    }

    /// Each object is there whole or not at all.
    pub fn put(&self, objects: Vec<(String, Vec<u8>)>) -> Result<(), Failure> {
        let put = async |(key, bytes): (String, Vec<u8>)| {
            self.store.put(&Path::parse(key)?, bytes.into()).await.map(drop)
        };
        self.request(stream::iter(objects).map(put).buffered(REQUESTS_AT_ONCE).try_collect())
    }

    fn list_pages(
        &self,
        start: &str,
        mut options: PaginatedListOptions,
    ) -> Result<(Vec<Object>, Vec<String>), Failure> {
        let (mut objects, mut folders) = (Vec::new(), Vec::new());
        loop {
            let page = self.request(self.store.list_paginated(Some(start), options.clone()))?;
            objects.extend(page.result.objects.into_iter().map(|it| Object {
                key: it.location.into(),
                size: it.size,
                modified: it.last_modified.into(),
            }));
            folders.extend(page.result.common_prefixes.into_iter().map(String::from));
            options.page_token = page.page_token;
            if options.page_token.is_none() {
                return Ok((objects, folders));
            }
        }
    }

    pub fn wait_for<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    fn request<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Failure> {
        self.wait_for(request).map_err(|error| self.explain(&error.into()))
    }

    /// The library tells most refusals apart only in their text.
    fn explain(&self, error: &anyhow::Error) -> Failure {
        let (Self { name, endpoint, .. }, text) = (self, format!("{error:#}"));
        let has = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
        let [id, secret] = KEYS;
        let refusal = if has(&["NoSuchBucket"]) {
            Some(format!("{endpoint} has no bucket `{name}`. Make it, or check the URL"))
        } else if has(&BAD_CREDENTIALS) {
            Some(format!("{endpoint} does not accept the credentials. Check {id} and {secret}"))
        } else if has(&["403 Forbidden", "401 Unauthorized"]) {
            Some(format!(
                "{endpoint} denies that to these credentials. Check their rights to `{name}`"
            ))
        } else if has(&["redirect", "AuthorizationHeaderMalformed"]) {
            Some(format!("the bucket `{name}` is in another region. Set AWS_REGION"))
        } else if has(&["invalid peer certificate"]) {
            Some(format!(
                "the certificate of {endpoint} is not trusted for that name. Check --endpoint, or \
                 set SSL_CERT_FILE to the certificate of your authority"
            ))
        } else {
            None
        };
        let cause = error.root_cause().to_string();
        let outage = || {
            format!("no good answer from {endpoint}: {cause}. Check --endpoint, and that it is up")
        };
        Failure { is_permanent: refusal.is_some(), message: refusal.unwrap_or_else(outage) }
    }
}
