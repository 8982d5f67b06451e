//! Showing that long work goes on. Nothing is drawn unless standard error is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TICK: Duration = Duration::from_millis(200);

/// It is cleared when it is dropped.
pub fn bar(what: &'static str, total: u64) -> ProgressBar {
    styled(ProgressBar::new(total), what, "{msg} {wide_bar} {percent}%, {eta} left")
}

/// For `work` whose length is not known.
pub fn during<T>(what: &'static str, work: impl FnOnce() -> T) -> T {
    let spinner = styled(ProgressBar::new_spinner(), what, "{msg} {spinner} {elapsed}");
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(TICK);
    }
    work()
}

fn styled(bar: ProgressBar, what: &'static str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    bar.with_style(style).with_message(what).with_finish(ProgressFinish::AndClear)
}
