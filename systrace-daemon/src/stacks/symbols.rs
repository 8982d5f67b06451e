//! Asking the [symbol server](super::symbol_server) for names, and replacing it when a file
//! brings it down.

use std::{
    collections::BTreeMap,
    io::{self, BufRead as _, BufReader, Write as _},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt as _},
    },
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;

use super::symbol_server::{Answer, OPTION, Question, Symbol};
use crate::binary::{Library, LibraryId};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Symbols {
    server: Option<Server>,
    asked: HashMap<LibraryId, Asked>,
}

struct Asked {
    /// Kept open, so that its path stays its own.
    library: Arc<Library>,
    /// How often it has ended a server.
    failures: u8,
    /// By their first offsets. Samples land on ever new instructions of the same functions.
    functions: BTreeMap<u64, Answer>,
}

struct Server {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Symbols {
    /// Tries with debug information, then with the symbol table alone, and then no more.
    pub fn look_up(&mut self, library: &Arc<Library>, offset: u64) -> Vec<Symbol> {
        let Asked { library, failures, functions } =
            self.asked.entry(library.id).or_insert_with(|| Asked {
                library: library.clone(),
                failures: 0,
                functions: BTreeMap::new(),
            });
        if let Some((_, known)) = functions.range(..=offset).next_back()
            && known.offsets.contains(&offset)
        {
            return known.symbols.clone();
        }
        // A file that is rewritten in place would give the names of other code.
        while *failures < 2 && library.is_unchanged() {
            let question =
                Question { path: library.path(), offset, with_debug_information: *failures == 0 };
            let answer =
                self.server.take().map_or_else(Server::start, Ok).and_then(|mut server| {
                    let answer = server.ask(&question)?;
                    self.server = Some(server);
                    Ok(answer)
                });
            match answer {
                Ok(answer) if answer.offsets.is_empty() => return answer.symbols,
                Ok(answer) => {
                    return functions.entry(answer.offsets.start).or_insert(answer).symbols.clone();
                }
                Err(error) => log::debug!("the symbol server failed on {:?}: {error}", library.id),
            }
            *failures += 1;
        }
        Vec::new()
    }
}

impl Server {
    fn start() -> io::Result<Self> {
        let (socket, its_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let child = Command::new("/proc/self/exe")
            .arg0(env!("CARGO_PKG_NAME"))
            .arg(format!("--{OPTION}"))
            .stdin(OwnedFd::from(its_end.try_clone()?))
            .stdout(OwnedFd::from(its_end))
            .stderr(Stdio::null())
            // Ctrl-C must leave it to name the last stacks.
            .process_group(0)
            .spawn()?;
        Ok(Self { child, socket: BufReader::new(socket) })
    }

    fn ask(&mut self, question: &Question) -> io::Result<Answer> {
        let mut line = serde_json::to_string(question)? + "\n";
        self.socket.get_mut().write_all(line.as_bytes())?;
        line.clear();
        self.socket.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
