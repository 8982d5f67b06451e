//! Asking the [symbol server](super::symbol_server) for names, and replacing it when a file
//! brings it down.

use std::{
    collections::BTreeMap,
    fs::File,
    os::{
        fd::OwnedFd,
        unix::{
            fs::{FileExt as _, MetadataExt as _, OpenOptionsExt as _},
            net::UnixStream,
        },
    },
    path::Path,
    process::Child,
    thread,
};

use anyhow::{Context as _, Result, bail, ensure};
use systrace_recording::Printable;

use super::{
    Cache,
    symbol_protocol::{
        Channel, FoundSymbols, REQUEST_TIMEOUT, ServerMessage, Symbol, SymbolRequest,
    },
    symbol_server::OPTION,
};
use crate::binary::{Library, LibraryId, path_of};

/// Bounds the debug files and warnings of one request, as the server is not trusted.
const MAX_MESSAGES: usize = 32;
const MAX_LIBRARIES: usize = 1024;

#[derive(Default)]
pub struct Symbols {
    server: Option<Server>,
    libraries: Cache<LibraryId, LibrarySymbols, MAX_LIBRARIES>,
}

/// A library as one process has it.
#[derive(Clone, Copy)]
pub struct MappedLibrary<'a> {
    pub library: &'a Library,
    pub pid: u32,
    /// In that process's mount namespace.
    pub path: &'a str,
}

#[derive(Default)]
struct LibrarySymbols {
    /// How often the library has brought a server down.
    failures: u8,
    /// By their first offsets. Samples land on ever new instructions of the same functions.
    functions: BTreeMap<u64, FoundSymbols>,
}

struct Server {
    child: Child,
    channel: Channel<UnixStream>,
}

impl Symbols {
    /// Tries with debug information, then with the symbol table alone, and then no more.
    pub fn look_up(&mut self, mapped: MappedLibrary<'_>, offset: u64) -> Vec<Symbol> {
        let MappedLibrary { library, path, .. } = mapped;
        let LibrarySymbols { failures, functions } =
            self.libraries.get_or_insert(library.id, Default::default);
        if let Some((_, known)) = functions.range(..=offset).next_back()
            && known.offsets.contains(&offset)
        {
            return known.symbols.clone();
        }
        // A file that is rewritten in place would give the names of other code.
        while *failures < 2 && library.is_unchanged() {
            let with_debug_info = *failures == 0;
            let library = format!("{:?}", library.id);
            let request = SymbolRequest { library, path: path.into(), offset, with_debug_info };
            match Server::request_or_stop(&mut self.server, &request, mapped) {
                Ok(found) if found.offsets.is_empty() => return found.symbols,
                Ok(found) => {
                    return functions.entry(found.offsets.start).or_insert(found).symbols.clone();
                }
                Err(error) => {
                    let lost = if with_debug_info { "file and line" } else { "names" };
                    let path = Printable(path);
                    log::warn!(
                        "frames in {path} lack {lost}, as the symbol server failed: {error}"
                    );
                }
            }
            *failures += 1;
        }
        Vec::new()
    }
}

impl Server {
    fn start() -> Result<Self> {
        let (socket, its_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        socket.set_write_timeout(Some(REQUEST_TIMEOUT))?;
        let child =
            crate::helper::command(OPTION).env_clear().stdin(OwnedFd::from(its_end)).spawn()?;
        Ok(Self { child, channel: Channel::new(socket) })
    }

    /// Starts a server if `slot` has none, and leaves it empty after a failure.
    fn request_or_stop(
        slot: &mut Option<Self>,
        request: &SymbolRequest,
        mapped: MappedLibrary<'_>,
    ) -> Result<FoundSymbols> {
        let mut server = slot.take().map_or_else(Self::start, Ok)?;
        let found = server.request(request, mapped);
        if found.is_ok() {
            *slot = Some(server);
        } else {
            let Self { mut child, .. } = server;
            let _ = child.kill();
            // The kill is refused without CAP_KILL, and this thread must not wait for a hang.
            let _ = thread::Builder::new().spawn(move || child.wait());
        }
        found
    }

    fn request(
        &mut self,
        request: &SymbolRequest,
        mapped: MappedLibrary<'_>,
    ) -> Result<FoundSymbols> {
        // If the server has exited, what it last wrote says why.
        let sent = self.channel.send(request, Some(&mapped.library.file));
        for _ in 0..MAX_MESSAGES {
            match self.channel.receive()?.0 {
                ServerMessage::Found(found) => return sent.map(|()| found),
                ServerMessage::Warning(warning) => log::warn!("{}", Printable(&warning)),
                ServerMessage::OpenDebugFile(path) => {
                    self.channel.send(&(), mapped.find_debug_file(&path).as_ref())?;
                }
            }
        }
        bail!("it sends too many messages")
    }
}

impl MappedLibrary<'_> {
    /// Looks in the process's mount namespace, and then in the daemon's.
    fn find_debug_file(self, path: &Path) -> Option<File> {
        let in_process = format!("/proc/{}/root/{}", self.pid, path.display());
        let locate = |path: &Path| File::options().read(true).custom_flags(libc::O_PATH).open(path);
        let link = locate(in_process.as_ref()).or_else(|_| locate(path)).ok()?;
        let warn = |error: &anyhow::Error| {
            log::warn!(
                "{} is not used as a debug file: {error}",
                Printable(&path.to_string_lossy())
            );
        };
        open_debug_file(&link, &self.library.file).inspect_err(warn).ok()
    }
}

/// Opens what the `O_PATH` descriptor `link` leads to. The job chooses the path, so it must not get
/// root to open a device, or a private file that is not its own.
fn open_debug_file(link: &File, library: &File) -> Result<File> {
    let (debug, library) = (link.metadata()?, library.metadata()?);
    ensure!(debug.is_file(), "it is not a regular file");
    let is_own = (debug.uid(), debug.dev()) == (library.uid(), library.dev());
    ensure!(
        is_own || debug.mode() & libc::S_IROTH != 0,
        "it is private. Make it readable by all, or give it the library's owner and file system"
    );
    let (file, mut magic) = (File::open(path_of(link))?, [0; 4]);
    let is_elf = file.read_exact_at(&mut magic, 0).is_ok() && magic == object::elf::ELFMAG;
    is_elf.then_some(file).context("it is not an ELF file")
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt as _};

    use super::*;

    #[test]
    fn a_debug_link_opens_only_elf_files_that_are_public_or_the_librarys_own() {
        let folder = tempfile::tempdir().unwrap();
        let create = |name, bytes: &[u8], mode| {
            let path = folder.path().join(name);
            fs::write(&path, bytes).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            File::open(path).unwrap()
        };
        let (public, private) = (create("a", b"\x7fELF", 0o644), create("b", b"\x7fELF", 0o600));
        let elsewhere = File::open("/proc/self/status").unwrap();
        let refusal = |link, library| open_debug_file(link, library).unwrap_err().to_string();

        assert!(open_debug_file(&public, &elsewhere).is_ok());
        assert!(open_debug_file(&private, &public).is_ok());
        assert!(refusal(&private, &elsewhere).starts_with("it is private"));
        let (text, directory) = (create("c", b"secret", 0o644), File::open(&folder).unwrap());
        assert_eq!(refusal(&text, &public), "it is not an ELF file");
        assert_eq!(refusal(&directory, &public), "it is not a regular file");
    }
}
