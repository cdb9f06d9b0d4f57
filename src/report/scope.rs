//! The part of a run's report that says what was tested and what was not.

use std::collections::BTreeSet;

use super::cell_status::CellStatus;
use super::grid::{self, POSTURES};
use super::notes::Fact;
use super::run_kind;
use crate::results::{Guarantee, Mode, OwnScenario, Run, Tested, Verdict};
use crate::util::text;

/// How many digits of a hash the table format shows.
const SHORT_HASH: usize = 12;
const UNKNOWN: &str = "unknown";

pub struct Scope {
    /// What was tested, what was not, and on which host.
    facts: Vec<Fact>,
    /// The ids of the scenarios that were not run, and of those that were skipped.
    left_out: Vec<Fact>,
    hashes: Vec<Fact>,
    /// Where the user's own scenarios ran.
    pub own_heading: &'static str,
    pub own: Vec<OwnResult>,
}

/// One of the user's scenarios, with its worst status in any posture.
pub struct OwnResult {
    pub status: CellStatus,
    pub id: String,
    pub title: String,
}

impl Scope {
    pub fn of(run: &Run) -> Self {
        let not_run = BTreeSet::from_iter(run.not_run.iter().map(|case| &*case.scenario));
        let skipped = run
            .results
            .iter()
            .filter(|case| case.verdict == Verdict::Skipped);
        let skipped = BTreeSet::from_iter(skipped.map(|case| &*case.scenario));
        let (tested, mut not_tested, own_heading) = describe_jail(run);
        let mut left_out = Vec::new();
        for (label, ids) in [("not run", not_run), ("skipped", skipped)] {
            if !ids.is_empty() {
                not_tested += &format!("; {} {label}", count_scenarios(ids.len()));
                left_out.push((label, Vec::from_iter(ids).join(", ")));
            }
        }

        let mut facts = vec![("tested", tested), ("not tested", not_tested)];
        let private = run
            .tested
            .iter()
            .map(|tested| tested.private_hosts.join(", "));
        facts.extend(private.filter(|list| !list.is_empty()).map(|list| {
            (
                "LAN opened",
                format!("The config lets the jail reach your own network at {list}"),
            )
        }));
        facts.extend(ran_once(run));
        let host = run.tested.as_ref().and_then(|tested| tested.host.clone());
        facts.extend(host.map(|host| ("host", host)));
        let own = run.own_scenarios().iter().map(|own| own_result(run, own));
        let hashes = run.tested.iter().flat_map(hashes);
        Self {
            facts,
            left_out,
            hashes: hashes
                .filter(|(label, _)| !run.is_of_sandbox() || *label != "image")
                .collect(),
            own_heading,
            own: own.collect(),
        }
    }

    /// Every fact, with whole hashes.
    pub fn in_full(&self) -> Vec<Fact> {
        let hash = |(label, hash): &Fact| match hash.as_str() {
            UNKNOWN => (*label, hash.clone()),
            _ => (*label, format!("sha256:{hash}")),
        };
        let facts = self.facts.iter().chain(&self.left_out).cloned();
        facts.chain(self.hashes.iter().map(hash)).collect()
    }

    /// The facts for a terminal: no list of ids, and the start of each hash.
    pub fn in_brief(&self) -> Vec<Fact> {
        let short = |(label, hash): &Fact| format!("{label} {hash:.SHORT_HASH$}");
        let hashes = Vec::from_iter(self.hashes.iter().map(short)).join(", ");
        let mut facts = self.facts.clone();
        facts.extend((!hashes.is_empty()).then_some(("sha256", hashes)));
        facts
    }
}

/// The guarantees that apply to a run, by whether any of their scenarios was measured.
pub struct Coverage {
    pub measured: Vec<Guarantee>,
    pub unmeasured: Vec<Guarantee>,
}

impl Coverage {
    /// `None` unless the run measured a live jail, where some guarantees cannot be measured.
    pub fn of_live_jail(run: &Run) -> Option<Self> {
        if run.mode != Mode::Verify {
            return None;
        }
        let applies = |guarantee: &Guarantee| {
            let is_promised = |posture| guarantee.is_promised_in(posture);
            POSTURES.into_iter().all(is_promised)
                || run
                    .results
                    .iter()
                    .any(|case| is_promised(case.posture) || case.guarantee == *guarantee)
        };
        let is_measured = |guarantee: &Guarantee| {
            let mut cases = run.results.iter();
            cases.any(|case| case.guarantee == *guarantee && case.verdict.is_measured())
        };
        let rows = grid::guarantees([run]).into_iter().filter(applies);
        let (measured, unmeasured) = rows.partition(is_measured);
        Some(Self {
            measured,
            unmeasured,
        })
    }

    /// Such as `measured 11 of 13 guarantees, but not tree-edits-kept, lifecycle`.
    pub fn describe(&self) -> String {
        let measured = self.measured.len();
        let total = measured + self.unmeasured.len();
        let mut text = format!("measured {measured} of {total} guarantees");
        if !self.unmeasured.is_empty() {
            let names = Vec::from_iter(self.unmeasured.iter().map(Guarantee::name));
            text += &format!(", but not {}", names.join(", "));
        }
        text
    }
}

/// Returns what was tested, what was not, and the heading of the user's own scenarios.
fn describe_jail(run: &Run) -> (String, String, &'static str) {
    let instance = run
        .tested
        .as_ref()
        .and_then(|tested| tested.instance.as_ref());
    let name = instance
        .map(|name| format!(" `{name}`"))
        .unwrap_or_default();
    match run.mode {
        Mode::Verify => (
            format!("Your live jail{name}, with its own config, tree and agents"),
            "Whatever would change the jail or send a packet to another device \
             (`lever acceptance` tests that in a lab)"
                .to_owned(),
            "Your own scenarios ran on your live jail.",
        ),
        Mode::Policy => (
            format!(
                "The grants, ports, posture and directories of the config{name}, in a throwaway lab"
            ),
            "Your tree, key, tools and images (`lever verify` tests a live jail), and Lever's own \
             scenarios (`lever acceptance` runs those)"
                .to_owned(),
            "",
        ),
        Mode::Measure => (
            format!(
                "A probe program in a scratch project, with the prefix: {}",
                run_kind::prefix(run).unwrap_or_default()
            ),
            "Settings in your home directory outside ~/.config, paths and sockets that the sandbox \
             is given by name, and escapes through a bug"
                .to_owned(),
            "Your own scenarios ran in the sandbox.",
        ),
        Mode::Acceptance | Mode::SelfTest => {
            let mut tested =
                "A throwaway lab, with Lever's own config and an empty tree".to_owned();
            if instance.is_some() {
                tested += &format!("; the config{name} gave only the backend and resources");
            }
            (
                tested,
                "Your own policy (`--policy` tests that), tree and agents (`lever verify` does)"
                    .to_owned(),
                "Your own scenarios ran in the lab, on its empty tree, so they say nothing about \
                 your files or agents. To test those, run `lever verify --scenarios DIR`.",
            )
        }
    }
}

fn ran_once(run: &Run) -> Option<Fact> {
    let copies = run.results.iter().filter(|case| case.measured_in.is_some());
    let ids = BTreeSet::from_iter(copies.map(|case| &case.scenario));
    let scenarios = count_scenarios(ids.len());
    let sentence = format!("{scenarios} that no posture affects ran once for both postures");
    (!ids.is_empty()).then_some(("postures", sentence))
}

fn hashes(tested: &Tested) -> Vec<Fact> {
    let known = |hash: &Option<String>| text::clip(hash.as_deref().unwrap_or(UNKNOWN), 64);
    // A lab's own config is part of the program, so the program's hash covers it.
    let config = tested.config_sha256.is_some();
    let config = config.then(|| ("config", known(&tested.config_sha256)));
    let others = [
        ("image", known(&tested.image_sha256)),
        ("lever", known(&tested.lever_sha256)),
        ("scenarios", known(&tested.scenarios_sha256)),
    ];
    config.into_iter().chain(others).collect()
}

fn own_result(run: &Run, own: &OwnScenario) -> OwnResult {
    let self_test = run.is_self_test();
    let cases = run.results.iter().filter(|case| case.scenario == own.id);
    let worst = cases
        .map(|case| CellStatus::of(case.verdict, self_test))
        .max();
    OwnResult {
        status: worst.unwrap_or(CellStatus::NotMeasured),
        id: own.id.clone(),
        title: own.title.clone(),
    }
}

fn count_scenarios(count: usize) -> String {
    format!("{count} scenario{}", if count == 1 { "" } else { "s" })
}
