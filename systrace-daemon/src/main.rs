//! The daemon's code is in its library, where fuzz targets can reach it too.

fn main() -> std::process::ExitCode {
    systrace_daemon::main()
}
