//! Recordings in S3-compatible storage.

mod bucket;
mod download;
mod growing;
mod listing;
pub mod pieces;

use std::path::Path;

pub use self::{
    bucket::{Access, Bucket, Failure},
    download::{Fetcher, locked},
    growing::GrowingBucket,
    listing::Listing,
};

const SCHEME: &str = "s3://";

/// `None` for a folder.
pub fn url(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| text.starts_with(SCHEME))
}
