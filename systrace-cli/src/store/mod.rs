//! Recordings in S3-compatible storage: reading them there, and putting them there.

mod bucket;
mod listing;
pub mod ship;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use systrace_recording::{Disk, JobFiles, Recording, Storage};

pub use self::bucket::Access;
use self::{bucket::Bucket, listing::Listing};

const SCHEME: &str = "s3://";
/// Ledgers take 4 to 20 times as much in memory as in files.
pub const HELD_BYTES: u64 = 8 << 20;

/// The recordings that a command reads.
#[derive(clap::Args)]
pub struct Sources {
    /// A daemon's --output, one job's folder in it, or s3://BUCKET/PREFIX. Those of several nodes are joined
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    access: Access,
}

/// The stores that a recording's events are still to be fetched from.
#[derive(Default)]
pub struct Stores(Vec<Arc<Listing>>);

impl Sources {
    pub fn one(folder: &Path, access: &Access) -> Self {
        Self { folders: vec![folder.into()], access: access.clone() }
    }

    /// See [`Recording::of`].
    pub fn open(&self, held_bytes: u64) -> Result<(Recording, Stores)> {
        let (mut found, mut stores) = (Vec::new(), Stores::default());
        for folder in &self.folders {
            let (storage, folder): (Arc<dyn Storage>, _) = match url(folder) {
                Some(url) => {
                    let listing = Arc::new(Listing::of(Bucket::at(url, &self.access)?)?);
                    stores.0.push(listing.clone());
                    (listing.clone(), listing.root())
                }
                None => (Arc::new(Disk), folder.clone()),
            };
            found.extend(JobFiles::find(&storage, &folder)?);
        }
        Ok((Recording::of(found, held_bytes)?, stores))
    }
}

impl Stores {
    /// A verdict from what happened to arrive would pass for a whole one.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|listing| listing.check())
    }
}

fn url(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| text.starts_with(SCHEME))
}
