//! Man pages, shell completions and the manual's reference, from a program's own definition of its
//! command line.

mod markdown;

use std::{env, fs, io, path::Path, process};

use clap::Command;
use clap_complete::{Shell, generate};

pub use crate::markdown::{reference, table};

/// If the arguments are `--write-manual FOLDER`, fills that as `/usr/share` is laid out, and exits.
pub fn write_if_asked(command: impl FnOnce() -> Command) {
    let arguments: Vec<_> = env::args_os().skip(1).take(3).collect();
    let [flag, folder] = &arguments[..] else { return };
    if flag == "--write-manual" {
        if let Err(error) = write(command(), folder.as_ref()) {
            eprintln!("error: cannot write to {}: {error}", folder.display());
            process::exit(1);
        }
        process::exit(0);
    }
}

fn write(mut command: Command, share: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(command.clone(), pages)?;
    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        let mut script = Vec::new();
        generate(shell, &mut command, &name, &mut script);
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(folder).join(file), script)?;
    }
    Ok(())
}
