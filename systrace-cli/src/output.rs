//! Writing files that are whole or not there at all, and no more readable than a recording.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt as _, OpenOptionsExt as _, PermissionsExt as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use rustix::{fs::Mode, process::umask};

const FILE_MODE: u32 = 0o640;
const FOLDER_MODE: u32 = 0o750;

/// Keeps whatever any command creates from other users. A stricter umask stays in force.
pub fn restrict_umask() {
    let least = Mode::WGRP | Mode::RWXO;
    umask(umask(least) | least);
}

/// Opens a file for appending, and creates it and its folders if need be. The modes are given
/// here too, since a default ACL overrides the umask.
pub fn append_to(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), create_folders)?;
    File::options().append(true).create(true).mode(FILE_MODE).open(path)
}

fn create_folders(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path)
}

/// Opens a device or a pipe as it is. The file behind a link is made private, and then emptied.
fn open_in_place(path: &Path) -> io::Result<File> {
    let file =
        File::options().write(true).create(true).truncate(false).mode(FILE_MODE).open(path)?;
    let found = file.metadata()?;
    if found.is_file() {
        let mode = found.permissions().mode() & 0o777;
        if mode & !FILE_MODE != 0 {
            file.set_permissions(Permissions::from_mode(mode & FILE_MODE))?;
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// Has `fill` write `path`, which `flag` named. `-` is standard output.
pub fn write_whole(
    path: &Path,
    flag: &str,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let cannot_write =
        || format!("cannot write {}. Give {flag} a writable place with free space", path.display());
    let fill = |file: &mut dyn Write| {
        fill(file).map_err(|it| if it.is::<io::Error>() { it.context(cannot_write()) } else { it })
    };
    if path == Path::new("-") {
        return fill(&mut io::stdout().lock());
    }
    if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        return fill(&mut open_in_place(path).with_context(cannot_write)?);
    }
    // A failure leaves no half file, and an earlier one as it was.
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mode = path.metadata().map_or(FILE_MODE, |old| old.permissions().mode() & FILE_MODE);
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(folder);
    let mut draft =
        draft.map_err(|error| io::Error::from(error.kind())).with_context(cannot_write)?;
    fill(draft.as_file_mut())?;
    draft.persist(path).map(drop).with_context(cannot_write)
}

/// Has `fill` write into a draft of `folder`. The paths that it returns then replace those there.
pub fn write_folder(folder: &Path, fill: impl FnOnce(&Path) -> Result<Vec<PathBuf>>) -> Result<()> {
    ensure!(folder != Path::new("-"), "this format is a folder of files. Give --output a folder");
    let write = || {
        create_folders(folder)?;
        let draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(FOLDER_MODE))
            .tempdir_in(folder);
        let draft = draft.map_err(|error| io::Error::from(error.kind()))?;
        for (number, path) in fill(draft.path())?.into_iter().enumerate() {
            let place = folder.join(&path);
            create_folders(place.parent().unwrap_or(folder))?;
            if place.is_dir() && draft.path().join(&path).is_dir() {
                fs::rename(&place, draft.path().join(format!("replaced-{number}")))?;
            }
            fs::rename(draft.path().join(path), place)?;
        }
        anyhow::Ok(())
    };
    let remedy =
        || format!("cannot write in {}. Give --output a folder with free space", folder.display());
    write().map_err(|error| if error.is::<io::Error>() { error.context(remedy()) } else { error })
}
