//! The recordings that a command reads: in folders, in buckets, or those of the service.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use systrace_control::is_named;
use systrace_recording::{Disk, JobFiles, Printable, Recording, Storage};

use crate::{
    control::Daemon,
    service::{Service, files_of},
    store::{self, Access, Bucket, Fetcher, Listing},
};

/// Ledgers take 4 to 20 times as much in memory as in files.
pub const HELD_BYTES: u64 = 8 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = None)]
pub struct Sources {
    /// A daemon's --output, one job's folder in it, or s3://BUCKET/PREFIX. Those of several nodes are joined [default: your latest job, from the service]
    #[arg(value_name = "DIR")]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    daemon: Daemon,
    #[command(flatten)]
    access: Access,
}

/// The stores that a recording's events are still to be fetched from.
#[derive(Default)]
pub struct Stores(Vec<Arc<Fetcher>>);

impl Sources {
    pub fn one(folder: &Path, access: &Access) -> Self {
        Self { folders: vec![folder.into()], daemon: Daemon::default(), access: access.clone() }
    }

    /// See [`Recording::of`].
    pub fn open(&self, held_bytes: u64) -> Result<(Recording, Stores)> {
        let (mut found, mut stores) = (Vec::new(), Stores::default());
        if self.folders.is_empty() {
            let files = files_of(&Service::find(&self.daemon)?.latest()?)?;
            return Ok((Recording::of(files, held_bytes)?, stores));
        }
        for folder in &self.folders {
            let (storage, folder): (Arc<dyn Storage>, _) = match store::url(folder) {
                Some(url) => {
                    let listing = Listing::of(Bucket::at(url, &self.access)?)?;
                    stores.0.push(listing.fetcher.clone());
                    let root = listing.root.clone();
                    (Arc::new(listing), root)
                }
                None => (Arc::new(Disk), folder.clone()),
            };
            found.extend(JobFiles::find(&storage, &folder)?);
        }
        if let Some(id) = &self.daemon.job {
            let is_it = |files: &&JobFiles| {
                let name = files.folder.file_name().unwrap_or_default().to_string_lossy();
                files.header().is_some_and(|header| is_named(&name, &header.labels, id))
            };
            let its = Vec::from_iter(found.iter().filter(is_it).map(|it| it.folder.clone()));
            // Its imports are in its folder.
            found.retain(|files| its.iter().any(|folder| files.folder.starts_with(folder)));
            stores.check()?;
            ensure!(
                !found.is_empty(),
                "no recording there is of a job `{}`. Check --job",
                Printable(id)
            );
        }
        Ok((Recording::of(found, held_bytes)?, stores))
    }
}

impl Stores {
    /// Fails if any read has, since a verdict on part of the data would mislead.
    pub fn check(&self) -> Result<()> {
        self.0.iter().find_map(|it| it.failure()).map_or(Ok(()), |failure| Err(failure.into()))
    }
}
