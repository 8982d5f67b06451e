//! `--check`: tries each thing that tracing needs, on the daemon itself.

use std::{
    io::{self, Write as _},
    path::Path,
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use nix::{
    sys::statvfs::statvfs,
    unistd::{AccessFlags, access},
};
use systrace_common::{event::Kind, probe::Site, process::UNCOUNTED, wait::FileCall};
use systrace_recording::MIN_DISK_CAP;

use crate::{
    binary::Libraries,
    clock,
    collectors::{self, Collector, IO_CALLS, SCHED, STACKS, TABLE},
    kernel::{Kernel, KernelEvent, Layout, Trap, host},
    options::RecordingOptions,
    target::{Target, mapping_at},
    trace::unwritable,
};

const BTF_HINT: &str = "If you gave --btf, make sure that it is this kernel's";

#[derive(Default)]
struct Checklist {
    failed: bool,
}

impl Checklist {
    fn line(&mut self, subject: &str, outcome: Result<String>) -> bool {
        self.value(subject, outcome, String::clone).is_some()
    }

    fn value<T>(
        &mut self,
        subject: &str,
        outcome: Result<T>,
        text: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &outcome {
            Ok(value) => print("ok", subject, &text(value)),
            Err(error) => print("FAIL", subject, &format!("{error:#}")),
        }
        self.failed |= outcome.is_err();
        outcome.ok()
    }
}

fn print(mark: &str, subject: &str, text: &str) {
    let _ = writeln!(io::stdout(), "{mark:<5}{subject:<11}{text}");
}

pub fn run(options: &RecordingOptions) -> ExitCode {
    let mut list = Checklist::default();
    let is_safe = list.line(
        "kernel",
        host::check_kernel().map(|version| format!("Linux {version}, {}", std::env::consts::ARCH)),
    );
    let is_allowed = list.line(
        "privilege",
        host::check_privileges().map(|()| "CAP_SYS_ADMIN and CAP_SYS_PTRACE".into()),
    );
    let layout =
        list.value("BTF", Layout::read(&options.btf), |_| options.btf.display().to_string());
    list.value("catalog", collectors::load_catalog(&options.catalog), |catalog| {
        format!("collectors {}", catalog.collectors.join(", "))
    });
    list.line("output", free_space(&options.output));

    if let Some(layout) = layout.filter(|_| is_safe && is_allowed) {
        let kernel = list.value("eBPF", Kernel::load(layout, options.kernel_settings()), |_| {
            "the programs load".into()
        });
        if let Some(mut kernel) = kernel {
            list.line("uprobes", probe_myself(&mut kernel));
            list.line("sched", watch_myself_sleep(&mut kernel));
            list.line("waits", watch_myself_wait(&mut kernel));
            list.line("stacks", sample_myself(&mut kernel, options.sample_period()));
            // Watchpoints are optional, as some hosts can never have them.
            match kernel.watchpoints {
                Some(Ok(_)) => print("ok", "watch", "a hardware watchpoint can be set, and passed"),
                Some(Err(error)) => {
                    print("warn", "watch", &format!("{error:#}. Python spans will be estimates"))
                }
                None => {}
            }
        }
    } else {
        let _ = writeln!(
            io::stdout(),
            "eBPF and the collectors cannot be tried until those failures are mended."
        );
    }
    if list.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn free_space(output: &Path) -> Result<String> {
    let existing = output.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let free = || -> io::Result<u64> {
        existing.read_dir()?;
        access(existing, AccessFlags::W_OK)?;
        let disk = statvfs(existing)?;
        Some(disk.blocks_available() * disk.fragment_size())
            .filter(|&free| free >= MIN_DISK_CAP)
            .ok_or(io::ErrorKind::StorageFull.into())
    };
    Ok(format!(
        "{} has {} free",
        output.display(),
        ByteSize(free().map_err(|error| unwritable(output, &error))?)
    ))
}

#[inline(never)]
fn probed_function() {
    std::hint::black_box(clock::now_ns());
}

fn probe_myself(kernel: &mut Kernel) -> Result<String> {
    let myself = Target::open(std::process::id())?;
    kernel.table.follow(myself.pid, myself.start_ns, 0)?;
    let address = probed_function as *const () as u64;
    let code = myself.refresh_code();
    let mapping = mapping_at(&code, address).context("/proc does not show this program")?;
    let program = myself.library(mapping, &Libraries::default())?;
    let offset = mapping.offset_of(address);
    let _attached = kernel
        .uprobes
        .attach(&program.path(), &[Trap { offset, ..Trap::default() }], myself.pid)
        .map_err(|error| anyhow!("{error:#}. Use a kernel built with CONFIG_UPROBE_EVENTS=y"))?;
    kernel.uprobes.arm(myself.pid, address, Site { counter: UNCOUNTED, ..Site::default() })?;
    std::hint::black_box(probed_function as fn())();
    ensure!(
        saw(kernel, |it| it.header.kind == Kind::ENTER),
        "a probe attached but did not fire. {BTF_HINT}"
    );
    Ok(if kernel.uprobes.detaches_quickly() {
        "a probe fires".into()
    } else {
        "a probe fires. Detaching from a running job takes many seconds for each rank, without uprobe_multi (Linux 6.10)"
            .into()
    })
}

fn watch_myself_sleep(kernel: &mut Kernel) -> Result<String> {
    attach(kernel, Collector::named(SCHED))?;
    thread::sleep(Duration::from_millis(10));
    ensure!(saw(kernel, |it| it.header.kind == Kind::WOKEN), "no scheduler event came. {BTF_HINT}");
    Ok("scheduler events arrive".into())
}

fn watch_myself_wait(kernel: &mut Kernel) -> Result<String> {
    for row in TABLE.iter().filter(|row| row.needs_sched() || row.name == IO_CALLS) {
        attach(kernel, row)?;
    }
    let path = b"/proc/self/stat";
    std::fs::read(str::from_utf8(path)?)?;
    let is_seen = saw(kernel, |it| {
        it.header.kind == Kind::FILE_CALL
            && it.read::<FileCall>().is_some_and(|call| call.path.starts_with(path))
    });
    kernel.hooks.retain(&[]);
    ensure!(is_seen, "a system call could not be read. {BTF_HINT}");
    Ok("a thread's system call can be read".into())
}

fn sample_myself(kernel: &mut Kernel, period: Duration) -> Result<String> {
    attach(kernel, Collector::named(STACKS))?;
    let tasks = kernel.tasks.take().context("sampling is off")?;
    let is_listed = tasks.processes().any(|process| process.tid == std::process::id());
    let deadline_ns = clock::now_ns() + 100 * period.as_nanos() as u64;
    while is_listed && clock::now_ns() < deadline_ns {
        if saw(kernel, |it| it.header.kind == Kind::SAMPLE) {
            return Ok("samples arrive".into());
        }
    }
    bail!("no sample came. {BTF_HINT}")
}

fn attach(kernel: &mut Kernel, collector: &Collector) -> Result<()> {
    collector.hooks.iter().try_for_each(|hook| kernel.hooks.attach(hook))
}

fn saw(kernel: &mut Kernel, matches: impl Fn(KernelEvent<'_>) -> bool) -> bool {
    let mut seen = false;
    kernel.ring.drain(clock::now_ns(), |event| seen |= matches(event));
    seen
}
