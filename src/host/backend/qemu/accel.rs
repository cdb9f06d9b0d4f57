//! Decides whether to use KVM.
//!
//! Opening `/dev/kvm` does not prove that KVM can run a guest, so this module boots a test kernel.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::launch;
use super::monitor::Monitor;
use crate::config::Accel;
use crate::host::backend::arch;
use crate::host::confinement;
use crate::util::process::{Daemon, Error, STALL_LIMIT, interrupted, pause, wait_until};
use crate::util::progress;

const KERNEL_RAN: &str = "Unable to mount root fs";

/// Returns true for KVM and false for emulation. With `accel: auto`, a broken KVM is an error
/// unless `may_emulate` is set.
pub fn choose(asked: Accel, may_emulate: bool, kernel: &Path, owner: (u32, u32)) -> Result<bool> {
    static KVM_RESULT: OnceLock<Result<(), String>> = OnceLock::new();
    if asked == Accel::Tcg {
        return Ok(false);
    }
    let first = KVM_RESULT.get().is_none();
    let Err(why) =
        KVM_RESULT.get_or_init(|| try_kvm(kernel, owner).map_err(|error| format!("{error:#}")))
    else {
        return Ok(true);
    };
    if interrupted() {
        return Err(Error::Interrupted.into());
    }
    ensure!(
        asked == Accel::Auto,
        "`accel: kvm` is set, but KVM does not work: {why}"
    );
    ensure!(
        may_emulate,
        "KVM does not work: {why}. Emulation is slow and is not a security boundary; \
         to accept that, put `accel: tcg` in the config, or pass `--accel tcg` to `lever run`"
    );
    if first {
        progress::warn(format_args!(
            "falling back to software emulation, because KVM does not work: {why}"
        ));
    }
    Ok(false)
}

/// Boots `kernel` under KVM with no disk. If the kernel reports that it cannot mount its root, KVM
/// works.
///
/// A broken KVM makes QEMU pause the guest. This function watches for that status, so it fails
/// quickly and can still give a slow host a long timeout.
pub fn try_kvm(kernel: &Path, owner: (u32, u32)) -> Result<()> {
    ensure!(
        Path::new("/dev/kvm").exists(),
        "there is no /dev/kvm; enable virtualization on this host"
    );
    let mut qemu = launch::unprivileged_command(owner, true)?;
    let (ours, theirs) = UnixStream::pair()?;
    let (kernel, monitor) = (qemu.inherit(File::open(kernel)?), qemu.inherit(theirs));
    let arch::Arch {
        machine,
        kvm_cpu,
        console,
        ..
    } = arch::HOST;
    let options = format!(
        "-machine {machine} -accel kvm -cpu {kvm_cpu} -m 512 -no-reboot -serial stdio \
         -chardev socket,id=monitor,fd={monitor} -mon monitor,mode=control -kernel /proc/self/fd/{kernel}"
    );
    let qemu = qemu
        .args(options.split(' '))
        .args(["-append", &format!("{console} quiet panic=-1")]);
    let qemu = confinement::qemu(qemu, &launch::program()?)?;

    let dir = tempfile::tempdir()?;
    let trial = Daemon::new(dir.path(), "trial");
    trial.start(qemu, true)?;
    let printed = || {
        String::from_utf8_lossy(&std::fs::read(dir.path().join("trial.log")).unwrap_or_default())
            .into_owned()
    };
    let mut monitor = Monitor::new(ours).ok();
    let ended = progress::with_spinner("Trying KVM", || {
        wait_until(2 * STALL_LIMIT, || {
            // Poll slowly: each QMP query takes a lock that the guest's CPU also needs.
            pause(Duration::from_millis(250))?;
            let status = monitor.as_mut().and_then(|monitor| monitor.status().ok());
            Ok::<_, Error>(printed().contains(KERNEL_RAN) || status.as_deref() != Some("running"))
        })
    });
    trial.stop(Duration::from_secs(1))?;
    match (ended?, printed()) {
        (_, printed) if printed.contains(KERNEL_RAN) => Ok(()),
        (_, printed) if printed.contains("Permission denied") => bail!(
            "uid {} may not open /dev/kvm; give the device to the kvm group, and join that group",
            owner.0
        ),
        (true, printed) => {
            let cause = printed
                .lines()
                .find(|line| !line.trim().is_empty())
                .unwrap_or("QEMU gave no reason");
            bail!(
                "a test kernel did not run under KVM ({})",
                crate::util::text::clip(cause, 200)
            )
        }
        (false, _) => bail!("a test kernel hung under KVM"),
    }
}
