//! The vendors' real libraries that neither Debian nor PyTorch's own packages bring.

use std::path::Path;

use anyhow::Result;
use xshell::cmd;

use crate::{setup, workspace::Workspace};

/// HIP over HSA. And CUDA's driver and NVML, which have the real exports and refuse every call.
const CONDA_PACKAGES: [&str; 3] =
    ["hip-runtime-amd=6.3.3", "cuda-driver-dev_linux-64=13.2.75", "cuda-nvml-dev=13.2.51"];
/// The oldest PyTorch that torch_npu is still released for.
const OLD_TORCH: [&str; 2] = ["pytorch=2.1.2=cpu_generic_py311*", "numpy=1.26"];
const TORCH_NPU: &str = "torch-npu==2.14.0";

/// Leaves `vendors/conda`, `vendors/old-torch` and `vendors/npu` in the cache.
pub fn install(workspace: &Workspace, python: &Path) -> Result<()> {
    let folder = workspace.cache.join("vendors");
    setup::conda_packages(workspace, &folder.join("conda"), &CONDA_PACKAGES)?;
    setup::conda_packages(workspace, &folder.join("old-torch"), &OLD_TORCH)?;
    let npu = folder.join("npu");
    setup::once(workspace, &npu, TORCH_NPU, || {
        let pip = cmd!(workspace.shell, "{python} -m pip install --quiet --no-deps --no-compile");
        Ok(pip.arg("--target").arg(&npu).arg(TORCH_NPU).run()?)
    })
}
