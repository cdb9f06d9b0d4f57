//! Stops, destroys and reboots the lab's VM.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Lab;
use crate::config::BackendKind;
use crate::host::backend::{Halt, State};
use crate::host::instance::setup::with_inputs;
use crate::measure::under_test::JailUnderTest;
use crate::util::process::{STALL_LIMIT, wait_until};

const BOOT_TIMEOUT: Duration = Duration::from_secs(3600);
/// A reboot empties `/run`, so this file is gone afterwards. The kernel's boot id would not do,
/// because it does not change where the guest shares its kernel.
const BEFORE_REBOOT: &str = "/run/lever-before-reboot";
const WAIT_FOR_BOOT: &str = "systemctl is-system-running --wait; /usr/lib/systemd/systemd-networkd-wait-online --any --ipv4 --ipv6 --timeout=20";

impl Lab {
    /// Stops the VM and the broker, and keeps the disk.
    pub fn stop(&mut self, how: Halt) -> Result<()> {
        self.prepare_to_halt();
        self.jail.stop(how)
    }

    pub fn destroy(&mut self) -> Result<()> {
        self.save_logs();
        self.prepare_to_halt();
        self.identities.clear();
        self.jail.destroy()
    }

    /// Reboots from inside the guest and waits for the boot to finish. No bring-up follows.
    pub fn reboot(&mut self) -> Result<()> {
        self.jail
            .root_command("/", &["touch", BEFORE_REBOOT], false)?
            .run(STALL_LIMIT)?;
        self.disconnect();
        self.dirty.rebooted = true;
        self.jail.backend.reboot(&|| {
            // Ignore the result, because the reboot may close the connection before the command ends.
            let order = self.jail.root_shell("systemctl --no-block reboot", false)?;
            let _ = order.output(Duration::from_secs(30));
            Ok(())
        })?;
        ensure!(
            wait_until(BOOT_TIMEOUT, || self.has_rebooted())?,
            "the guest did not come back within {} s",
            BOOT_TIMEOUT.as_secs()
        );
        let wait = self.jail.root_shell(WAIT_FOR_BOOT, false)?;
        wait.output(BOOT_TIMEOUT)
            .context("the guest did not finish booting")?;
        Ok(())
    }

    /// Whether the runner has stopped or destroyed the VM since the last bring-up.
    pub fn is_halted(&self) -> bool {
        self.dirty.halted
    }

    /// How many processes the jail had just before the last halt, if the host can tell.
    pub fn processes_before_halt(&self) -> Option<usize> {
        self.processes_before_halt
    }

    fn prepare_to_halt(&mut self) {
        self.detect_broker_death();
        self.disconnect();
        self.processes_before_halt = self.project.count_processes();
        self.dirty.halted = true;
    }

    fn has_rebooted(&self) -> Result<bool> {
        // OrbStack may report a rebooting machine as stopped, and starts it to run a command.
        let may_be_down = self.jail.config.backend == BackendKind::Orbstack;
        ensure!(
            may_be_down || self.jail.backend.state()? == State::Running,
            "the machine stopped"
        );
        let script = with_inputs(
            &[("MARKER", BEFORE_REBOOT)],
            r#"[ -e "$MARKER" ] || echo rebooted"#,
        );
        let answer = self
            .jail
            .root_shell(&script, false)?
            .run(Duration::from_secs(60));
        Ok(answer.is_ok_and(|answer| answer.trim() == "rebooted"))
    }
}
