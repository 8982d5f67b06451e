#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    systrace_daemon::fuzz::python_lines(input);
});
