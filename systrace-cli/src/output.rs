//! Writing files that are whole or not there at all.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};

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
        return fill(&mut File::create(path).with_context(cannot_write)?);
    }
    // A failure leaves no half file, and an earlier one as it was.
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let mut draft =
        draft.map_err(|error| io::Error::from(error.kind())).with_context(cannot_write)?;
    fill(draft.as_file_mut())?;
    draft.persist(path).map(drop).with_context(cannot_write)
}

/// Has `fill` write into a draft of `folder`. The paths that it returns then replace those there.
pub fn write_folder(folder: &Path, fill: impl FnOnce(&Path) -> Result<Vec<PathBuf>>) -> Result<()> {
    ensure!(folder != Path::new("-"), "this format is a folder of files. Give --output a folder");
    let write = || {
        fs::create_dir_all(folder)?;
        let draft = tempfile::tempdir_in(folder).map_err(|error| io::Error::from(error.kind()))?;
        for (number, path) in fill(draft.path())?.into_iter().enumerate() {
            let place = folder.join(&path);
            fs::create_dir_all(place.parent().unwrap_or(folder))?;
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
