//! Reading an output folder as root, for a user who may not open it.

use std::{
    fs::File,
    io::{self, Read, Seek as _, SeekFrom},
    ops::Range,
    os::unix::fs::{FileExt as _, MetadataExt as _},
    path::{Component, Path},
};

use super::folder::Folder;
use crate::{Entry, Extent, Storage, segment::MAGIC};

/// The segments in an output folder, by paths that are relative to it. No path leads out of it and
/// no link is followed, so whoever may write there cannot have another file read.
#[derive(Debug)]
pub struct OutputFolder(Folder);

impl OutputFolder {
    /// Opens the folder that a daemon was given as `--output`.
    pub fn open(path: &Path) -> io::Result<Self> {
        Folder::open(path).map(Self)
    }

    /// Opens a file for reading, if it begins as a segment does.
    pub fn segment(&self, path: &Path) -> io::Result<File> {
        let name = path.file_name().and_then(|it| it.to_str()).ok_or(io::ErrorKind::NotFound)?;
        let file = self.folder(path.parent().unwrap_or(path))?.open_file(name)?;
        let (found, mut start) = (file.metadata()?, [0; MAGIC.len()]);
        let is_plain = found.is_file() && found.nlink() == 1;
        let is_segment = is_plain && file.read_exact_at(&mut start, 0).is_ok() && start == *MAGIC;
        is_segment.then_some(file).ok_or(io::ErrorKind::NotFound.into())
    }

    fn folder(&self, path: &Path) -> io::Result<Folder> {
        path.components().try_fold(self.0.folder(".")?, |parent, part| match part {
            Component::Normal(name) if let Some(name) = name.to_str() => parent.folder(name),
            _ => Err(io::ErrorKind::NotFound.into()),
        })
    }
}

impl Storage for OutputFolder {
    fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let folder = self.folder(path)?;
        let entry =
            |name: String| Entry { is_folder: folder.folder(&name).is_ok(), path: path.join(name) };
        Ok(folder.names()?.into_iter().filter(|it| !it.starts_with('.')).map(entry).collect())
    }

    fn measure(&self, path: &Path) -> io::Result<Extent> {
        let found = self.segment(path)?.metadata()?;
        Ok(Extent { length: found.len(), modified: found.modified()? })
    }

    fn open(&self, path: &Path, bytes: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        let mut file = self.segment(path)?;
        file.seek(SeekFrom::Start(bytes.start))?;
        Ok(Box::new(file))
    }

    fn is_being_written(&self, folder: &Path) -> bool {
        self.folder(folder).is_ok_and(|it| it.is_locked())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn only_segments_inside_the_folder_are_opened() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir_all(at("out/job")).unwrap();
        for path in ["secret", "linked", "out/job/own"] {
            fs::write(at(path), MAGIC).unwrap();
        }
        fs::write(at("out/job/notes"), "not a segment").unwrap();
        symlink(at("secret"), at("out/job/soft")).unwrap();
        symlink(root.path(), at("out/job/up")).unwrap();
        fs::hard_link(at("linked"), at("out/job/hard")).unwrap();

        let output = OutputFolder::open(&at("out")).unwrap();
        assert!(output.segment("job/own".as_ref()).is_ok());
        let absolute = at("secret").display().to_string();
        for path in
            ["job/notes", "job/soft", "job/hard", "job/up/secret", "job/../../secret", &absolute]
        {
            assert!(output.segment(path.as_ref()).is_err(), "{path}");
        }
    }
}
