//! What to call a process. Its arguments may hold secrets, so only one word of them is kept.

use systrace_recording::words::file_name;

use super::Target;

const MAX_COMMAND_BYTES: u64 = 4096;
const MAX_NAME_CHARS: usize = 64;

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Title {
    /// Its script, module or program.
    pub name: String,
    /// The kernel's name for its main thread.
    pub thread_name: String,
    /// Whether Python's `multiprocessing` started it as a fresh interpreter.
    pub is_spawned: bool,
}

impl Target {
    pub fn title(&self) -> Option<Title> {
        let text = |name| {
            Some(String::from_utf8_lossy(&self.read(name, MAX_COMMAND_BYTES).ok()?).into_owned())
        };
        let command = text("cmdline").filter(|command| !command.is_empty())?;
        Some(Title::new(&command, text("comm")?.trim_end_matches('\n')))
    }
}

impl Title {
    fn new(command: &str, thread_name: &str) -> Self {
        let mut words: Vec<&str> = command.trim_end_matches('\0').split('\0').collect();
        if let [title] = words[..] {
            // A rewritten title is one string, and may repeat the arguments.
            words = title.split(' ').collect();
        }
        let name =
            file_name(script(&words).unwrap_or(words[0])).chars().take(MAX_NAME_CHARS).collect();
        Self {
            name,
            thread_name: thread_name.into(),
            is_spawned: words.contains(&"--multiprocessing-fork"),
        }
    }
}

/// The script or module that a Python command line runs.
fn script<'a>(words: &[&'a str]) -> Option<&'a str> {
    let mut words = words.iter().copied();
    words.next().filter(|program| file_name(program).starts_with("python"))?;
    loop {
        match words.next()? {
            "-m" => return words.next(),
            "-W" | "-X" => drop(words.next()),
            option if option == "-" || option.starts_with('-') && option.contains('c') => {
                return None;
            }
            option if option.starts_with('-') => {}
            script => return Some(script),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_the_script_and_keeps_no_argument() {
        for (command, expected) in [
            ("/usr/bin/python3\0-u\0-W\0ignore\0/src/train.py\0--token\0secret\0", "train.py"),
            ("python\0-m\0torch.distributed.run\0train.py\0", "torch.distributed.run"),
            ("python\0-uc\0secret()\0", "python"),
            ("/bin/sh\0-c\0secret\0", "sh"),
            ("ray::Worker --token secret\0\0\0", "ray::Worker"),
        ] {
            assert_eq!(Title::new(command, "").name, expected);
        }
    }
}
