//! What frames, ranks and times are called. Text from a job may hold any character.

use std::{collections::BTreeSet, time::Duration};

use crate::{Frame, Language, proto::Exit};

impl Frame {
    /// The function with its line, or else with its offset in its library.
    pub fn located(&self) -> String {
        let function = self.function.as_deref().unwrap_or("(unknown)");
        match self {
            Self { file: Some(file), line: Some(line), .. } => {
                format!("{function} ({file}:{line})")
            }
            Self { file: Some(file), .. } => format!("{function} ({file})"),
            Self { module: Some(module), offset: Some(offset), .. } => {
                format!("{function} ({module}+{offset:#x})")
            }
            Self { lang: Language::Kernel, .. } => format!("{function} (kernel)"),
            Self { lang: Language::Python, .. } => format!("{function} (Python)"),
            _ => function.into(),
        }
    }

    /// Like [`Self::located`], with file names in place of paths, and no C++ signature.
    pub fn brief(&self) -> String {
        let short = |path: &Option<_>| path.as_deref().map(|path| file_name(path).into());
        let function = match &self.function {
            Some(name) if self.lang == Language::Native => Some(plain_name(name).into()),
            other => other.clone(),
        };
        Self { function, file: short(&self.file), module: short(&self.module), ..self.clone() }
            .located()
    }

    /// Whether it is Python that is in no installed package.
    pub fn is_users(&self) -> bool {
        let folders = ["/site-packages/", "/dist-packages/", "/lib/python"];
        let is_installed = |file: &str| folders.iter().any(|it| file.contains(it));
        // Compilers such as torch.compile make code from strings, or in a cache of their own.
        // A saved TorchScript model has its code inside its archive.
        let is_generated = |file: &str| {
            file.starts_with('<')
                || file.starts_with("code/__torch__")
                || file.contains("/torchinductor_")
        };
        self.lang == Language::Python
            && self.file.as_deref().is_some_and(|it| !is_installed(it) && !is_generated(it))
    }
}

impl std::fmt::Display for Exit {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self { oom_killed: true, .. } => {
                write!(out, "was killed by the kernel for want of memory")
            }
            Self { signal: Some(number), .. } => write!(out, "was ended by {}", signal(number)),
            Self { status, .. } => write!(out, "exited with status {}", status.unwrap_or(0)),
        }
    }
}

/// Such as `signal 9 (SIGKILL)`.
pub fn signal(number: u32) -> String {
    let name = nix::sys::signal::Signal::try_from(number.cast_signed());
    let name = name.ok().filter(|_| cfg!(target_os = "linux")).map(|name| format!(" ({name})"));
    format!("signal {number}{}", name.unwrap_or_default())
}

/// `stack` from the line that a user can change: the innermost of their own, or else of Python.
pub fn from_own_line(stack: &[Frame]) -> &[Frame] {
    let python = || stack.iter().position(|frame| frame.lang == Language::Python);
    &stack[stack.iter().position(Frame::is_users).or_else(python).unwrap_or(0)..]
}

/// A C++ function's name without its result, template arguments and parameters, which can take pages.
pub fn plain_name(signature: &str) -> String {
    let (mut plain, mut depth) = (String::new(), 0_usize);
    let without_clones = signature.split(" [clone ").next().unwrap_or(signature);
    for letter in without_clones.replace("(anonymous namespace)::", "").chars() {
        let stem = plain.trim_end_matches(['<', '>', '-', '(']);
        let is_operator = depth == 0 && stem.ends_with("operator");
        match letter {
            '<' | '>' if is_operator => plain.push(letter),
            '(' | ')'
                if is_operator && plain[stem.len()..] == *["", "("][usize::from(letter == ')')] =>
            {
                plain.push(letter)
            }
            '<' | '(' | '{' => depth += 1,
            '>' | ')' | '}' => depth = depth.saturating_sub(1),
            _ if depth == 0 => plain.push(letter),
            _ => {}
        }
    }
    let plain = plain.replace(" const", "").replace("::::", "::");
    let start = plain.find("operator").unwrap_or(plain.trim_end().len());
    let name =
        plain[plain[..start].rfind(' ').map_or(0, |space| space + 1)..].trim_matches([' ', ':']);
    if name.is_empty() || !signature.contains(['(', '<']) { signature } else { name }.into()
}

/// The last part of `path`.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Such as `0,2-4`, as `--ranks` takes them.
pub fn ranges(numbers: BTreeSet<u32>) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let numbers = Vec::from_iter(numbers);
    numbers.chunk_by(|one, next| one + 1 == *next).map(range).collect::<Vec<_>>().join(",")
}

/// The inverse of [`ranges`].
pub fn parse_ranges(text: &str) -> Option<Vec<u32>> {
    const MAX_NUMBERS: usize = 1 << 20;
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    let ranges: Vec<_> = text.split(',').map(range).collect::<Option<_>>()?;
    Some(ranges.into_iter().flatten().take(MAX_NUMBERS).collect())
}

/// Such as `rank 3` or `ranks 0-2`.
pub fn ranks(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers = BTreeSet::from_iter(numbers);
    format!("rank{} {}", if numbers.len() > 1 { "s" } else { "" }, ranges(numbers))
}

/// Such as `a, b and 7 more`.
pub fn some_of(names: &[&str], most: usize) -> String {
    match names.split_at_checked(most) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// A number of milliseconds, no more exact than is of use.
pub fn ms(value: f64) -> String {
    format!("{value:.*}", usize::from(value.abs() < 9.95))
}

/// Such as `12 s` or `3.5 hours`.
pub fn period(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "min")];
    let (length, unit) =
        units.into_iter().find(|(it, _)| seconds >= 2.0 * it).unwrap_or((1.0, "s"));
    format!("{} {unit}", ms(seconds / length))
}

/// A Unix time, as in RFC 3339.
pub fn date(unix_ns: u64) -> String {
    let time = std::time::UNIX_EPOCH + Duration::from_nanos(unix_ns);
    humantime::format_rfc3339_seconds(time).to_string()
}

/// The time of day of a Unix time.
pub fn clock(unix_ns: u64) -> String {
    format!("{} UTC", &date(unix_ns)[11..19])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_written_as_ranges() {
        assert_eq!(ranks([0, 2, 3, 4, 7, 8]), "ranks 0,2-4,7-8");
    }

    #[test]
    fn a_cxx_name_loses_all_but_its_scopes() {
        for (signature, expected) in [
            (
                "c10::ptr<Work, null<Work> > c10d::Group::run<f(int)::{lambda(T&)#1}>(T&)",
                "c10d::Group::run",
            ),
            ("void at::(anonymous namespace)::spin<8>(long)", "at::spin"),
            ("c10::TensorImpl::~TensorImpl() [clone .localalias]", "c10::TensorImpl::~TensorImpl"),
            ("a::f(int)::{lambda()#2}::operator()(int) const", "a::f::operator()"),
            ("std::ostream::operator<<(int)", "std::ostream::operator<<"),
            ("operator new(unsigned long)", "operator new"),
            ("void cut<short, …", "cut"),
            ("Notify Wait", "Notify Wait"),
            ("(others)", "(others)"),
        ] {
            assert_eq!(plain_name(signature), expected);
        }
    }

    #[test]
    fn times_take_the_unit_that_suits_them() {
        assert_eq!([3.26, 100.0, 9000.0].map(period), ["3.3 s", "100 s", "2.5 hours"]);
        assert_eq!(clock(u64::MAX), "23:34:33 UTC");
    }
}
