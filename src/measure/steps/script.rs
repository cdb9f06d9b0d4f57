//! The `run` and `tamper` steps, which run a scenario's scripts in the guest.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::StepContext;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::probe::image;
use crate::measure::scenario::{Area, Run};
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;
use crate::util::text;

impl StepContext {
    pub fn tamper(&self, lab: &mut Lab, script: &str) -> Result<()> {
        let variables = self.variables(lab);
        lab.tamper(script, &variables)
    }

    pub(super) fn run_script(
        &mut self,
        jail: &mut dyn JailUnderTest,
        run: &Run,
    ) -> Result<Vec<Evidence>> {
        let variables = self.variables(jail);
        for &source in run.from.iter() {
            jail.client()?.start_prober(source)?;
        }
        let outputs = jail.client()?.run_script(&run.from, &run.sh, &variables)?;
        let mut evidence = Vec::new();
        for (source, output) in run.from.iter().zip(outputs) {
            ensure!(
                output.code == 0,
                "the script failed in `{source}` with exit code {}: {}",
                output.code,
                output.stderr_tail()
            );
            let printed = output.stdout.trim();
            if let Some(name) = &run.save {
                self.saved.insert(name.clone(), printed.to_owned());
            }
            let Some(expected) = &run.prints else {
                continue;
            };
            let action = format!("{source} runs a script");
            let mut found = evidence::compare(action, expected.trim(), printed);
            found.observed = if printed.is_empty() {
                "nothing".to_owned()
            } else {
                text::clip(&jail.redact(printed), 400)
            };
            evidence.push(found);
        }
        Ok(evidence)
    }

    /// The environment of a scenario's script: the standard variables and each saved value.
    pub fn variables(&self, jail: &mut dyn JailUnderTest) -> BTreeMap<String, String> {
        let mut variables = standard_variables(jail);
        for name in self.saved.keys() {
            if let Ok(value) = self.saved_value(name) {
                variables.insert(name.variable(), value.to_owned());
            }
        }
        variables
    }
}

fn standard_variables(jail: &mut dyn JailUnderTest) -> BTreeMap<String, String> {
    let [host_tree, outside] = [Area::Tree, Area::Outside].map(|area| match jail.as_lab() {
        Some(lab) => lab.project().area(area).display().to_string(),
        None => String::new(),
    });
    let broker = &jail.config().broker;
    let ports = jail.canaries().ports;
    let aliases = jail.policy().aliases;
    let alias_ipv6 = aliases.v6.map(|address| address.to_string());
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| "none".to_owned());
    let kernel = nix::sys::utsname::uname().map_or("Linux".into(), |host| {
        host.sysname().to_string_lossy().into()
    });
    let variables = [
        ("ALIAS", jail.view().profile().alias.to_owned()),
        ("ALIAS_IPV4", aliases.v4.to_string()),
        ("ALIAS_IPV6", alias_ipv6.unwrap_or_default()),
        ("BROKER_PORT", broker.jail_port.to_string()),
        ("ADMIN_PORT", broker.admin_port.to_string()),
        ("ALLOWED_PORT", ports.allowed.to_string()),
        ("NEIGHBOUR_PORT", ports.neighbour.to_string()),
        ("SPARE_PORT", ports.spare.to_string()),
        ("HOST_BOOT_ID", boot_id.trim().to_owned()),
        ("HOST_KERNEL", kernel),
        ("HOST_TREE", host_tree),
        ("OUTSIDE", outside),
        (
            "NESTED_VIRT",
            jail.config().resources.nested_virt.to_string(),
        ),
        ("IMAGE", image::NAME.to_owned()),
        ("TREE_MODE", jail.config().tree_mode.to_string()),
    ];
    variables
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}
