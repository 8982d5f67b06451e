//! openEuler sysTrace's files, plugins and parameters, in terms of ours.

mod arguments;
mod plugins;

pub use plugins::{Plan, Plugin};

/// Where sysTrace looks for the Python functions to time.
pub const FUNCTION_LIST: &str = "/etc/systrace/config/PyFuncList";
/// The variable that names sysTrace's output folder.
pub const OUTPUT_VARIABLE: &str = "SYSTRACE_DUMP_PATH";
