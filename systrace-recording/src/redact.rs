//! Removing credentials from a job's text, such as a signed URL in a path or in a range's name.

use std::{
    borrow::Cow,
    sync::{Arc, LazyLock},
};

use foldhash::HashMap;
use regex::Regex;

use crate::{
    Batch, Event, Frame, Language, Stack, Value,
    proto::{Chunk, Facts, Header},
};

/// In each alternative, the groups around the secret are kept.
static SECRET: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x)
        # The user and password of a URL. In a path, its two slashes may have become one.
        # A password may hold a slash, unless only digits precede that, which are a port.
          (?<scheme>:/{1,2})
          (?: [^/:\x00-\x20]+ : [0-9]* [^0-9/\x00-\x20] [^\x00-\x20]* | [^/\x00-\x20]+ ) (?<at>@)
        # A whole query, since any of its parameters may be the secret. It may be percent-encoded.
        | (?<mark>\?|%3[Ff]) [A-Za-z0-9_.-]+ (?:=|%3[Dd]) [^"'\x00-\x20]*
        # A value with a telling name, wherever it stands.
        | (?<name>(?i-u:signature|\bsig|secret|passw(?:or)?d|credentials?|(?:api|access|account|secret)[_-]?key)(?:=|%3[Dd]))
          [^&"'\x00-\x20]+
        # A short value is more likely the index of a language model's token.
        | (?<token>(?i-u:token)(?:=|%3[Dd])) [^&"'\x00-\x20]{8,}
    "#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// `text` with `REDACTED` in place of each credential in it.
pub fn redact(text: &str) -> Cow<'_, str> {
    // Almost no text has any of these, and this runs for every event.
    if memchr::memchr3(b'=', b'@', b'%', text.as_bytes()).is_none() {
        return text.into();
    }
    SECRET.replace_all(text, "${scheme}${mark}${name}${token}REDACTED${at}")
}

fn redact_in_place<T: AsRef<str> + From<String>>(text: &mut T) {
    if let Cow::Owned(redacted) = redact(text.as_ref()) {
        *text = redacted.into();
    }
}

impl Batch {
    /// Applies [`redact`] to all of its text.
    pub fn redact(&mut self) {
        self.facts.redact();
        let mut stacks = Stacks::default();
        for Event { name, stack, args, .. } in self.events.iter_mut().chain(&mut self.in_flight) {
            redact_in_place(name);
            stack.iter_mut().for_each(|stack| stacks.redact(stack));
            for (_, value) in args {
                match value {
                    Value::Text(text) => redact_in_place(text),
                    Value::Stack(stack) => stacks.redact(stack),
                    _ => {}
                }
            }
        }
    }
}

impl Header {
    pub(crate) fn redact(&mut self) {
        let imported = self.import.iter_mut().map(|import| &mut import.file);
        self.labels.values_mut().chain(imported).for_each(redact_in_place);
    }
}

impl Chunk {
    pub(crate) fn redact(&mut self) {
        self.header.iter_mut().for_each(Header::redact);
        self.strings.iter_mut().for_each(redact_in_place);
        self.facts.iter_mut().for_each(Facts::redact);
    }
}

impl Facts {
    fn redact(&mut self) {
        let texts = (self.threads.iter_mut().map(|it| &mut it.name))
            .chain(self.files.iter_mut().map(|it| &mut it.path))
            .chain(self.groups.iter_mut().map(|it| &mut it.name))
            .chain(self.resources.iter_mut().map(|it| &mut it.scope))
            .chain(self.changes.iter_mut().map(|it| &mut it.detail))
            .chain(self.statuses.iter_mut().flat_map(|it| [&mut it.subject, &mut it.reason]));
        texts.for_each(redact_in_place);
        for process in &mut self.processes {
            redact_in_place(&mut process.name);
            process.rank.iter_mut().for_each(|rank| redact_in_place(&mut rank.job));
        }
    }
}

/// Many events share a stack. By its address: the original, which keeps that address in use, and
/// its redacted copy if it needs one.
#[derive(Default)]
struct Stacks(HashMap<usize, (Stack, Option<Stack>)>);

impl Stacks {
    fn redact(&mut self, stack: &mut Stack) {
        let new = || {
            (
                stack.clone(),
                stack.iter().any(has_secret).then(|| stack.iter().map(redacted).collect()),
            )
        };
        if let (_, Some(copy)) = self.0.entry(Arc::as_ptr(stack).addr()).or_insert_with(new) {
            *stack = copy.clone();
        }
    }
}

fn has_secret(frame: &Frame) -> bool {
    // A native function's name is long, and was fixed when it was compiled.
    let function = frame.function.iter().filter(|_| frame.lang == Language::Python);
    function
        .chain(&frame.file)
        .chain(&frame.module)
        .any(|text| matches!(redact(text), Cow::Owned(_)))
}

fn redacted(frame: &Frame) -> Frame {
    let mut frame = frame.clone();
    [&mut frame.function, &mut frame.file, &mut frame.module]
        .into_iter()
        .flatten()
        .for_each(redact_in_place);
    frame
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn credentials_go_and_the_text_around_them_stays() {
        for (text, expected) in [
            (
                "get https://b.s3/k.tar?X-Amz-Date=1&X-Amz-Signature=ab/cd now",
                "get https://b.s3/k.tar?REDACTED now",
            ),
            ("/cache/k.tar%3Fsv%3D2020%26sig%3Dabc", "/cache/k.tar%3FREDACTED"),
            ("…/20260101&X-AMZ-SIGNATURE=abc&part=3", "…/20260101&X-AMZ-SIGNATURE=REDACTED&part=3"),
            ("ftp://me:p@ss@host/x", "ftp://REDACTED@host/x"),
            ("s3://AKIA:se/cret@bucket/key", "s3://REDACTED@bucket/key"),
            ("/tmp/https:/ghp_abc@github.com/x", "/tmp/https:/REDACTED@github.com/x"),
            (
                "open('db password=x') HF_TOKEN=hf_abcdefgh",
                "open('db password=REDACTED') HF_TOKEN=REDACTED",
            ),
            ("AccountKey=abc api-key=训练", "AccountKey=REDACTED api-key=REDACTED"),
        ] {
            assert_eq!(redact(text), expected);
        }
    }

    #[test]
    fn ordinary_names_are_untouched() {
        for text in [
            "/data/year=2024/part-0.parquet",
            "decode token=17 max_tokens=100000000",
            "hf://datasets/org/name@main",
            "http://host:8080/models/llama@main",
            "torch.optim@Adam@step",
            "operator==(a, b) is it? 50%",
            "memcpy@GLIBC_2.14",
        ] {
            assert_eq!(redact(text), text);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_signature_survives_whatever_surrounds_it(before in "[ -~]{0,20}", after in "[ -~]{0,20}") {
            let text = format!("{before}?X-Amz-Signature=0123456789abcdef{after}");
            prop_assert!(!redact(&text).contains("6789abcdef"));
        }
    }
}
