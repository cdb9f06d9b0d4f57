//! Works out, from a run's cases, the strongest attacker that a guarantee held against.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;

use super::{Attacker, CaseResult, Guarantee, Mode, NotRun, Run, Verdict};
use crate::policy::Posture;

/// What one guarantee was measured to hold against.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Holding {
    /// The strongest attacker that the guarantee held against. Null if there is none.
    pub attacker: Option<Attacker>,
    /// False if the run does not show whether the guarantee holds against any attacker.
    pub measured: bool,
    /// Some scenarios for `attacker`, or for a weaker one, were left out or skipped in whole or in
    /// part.
    pub partly_run: bool,
}

/// A run's cases of one guarantee.
struct Cases<'a> {
    run: &'a Run,
    guarantee: Guarantee,
    results: Vec<&'a CaseResult>,
    not_run: Vec<&'a NotRun>,
}

impl Holding {
    pub fn label(self) -> String {
        match self.attacker {
            Some(attacker) => attacker.to_string(),
            None if self.measured => "none".to_owned(),
            None => "not measured".to_owned(),
        }
    }

    /// The label for a place where no verdict stands beside it.
    pub fn full_label(self) -> String {
        self.label() + if self.partly_run { " (partly run)" } else { "" }
    }
}

impl Run {
    /// Returns `None` for a guarantee of the user's own whose scenarios name no attacker, and for a
    /// sandbox, in which the probe has only the rights that the sandbox gives it.
    pub fn holding(&self, guarantee: Guarantee) -> Option<Holding> {
        if self.is_of_sandbox() {
            return None;
        }
        let cases = Cases::of(self, guarantee);
        let baseline = cases.baseline()?;
        if self.is_self_test() {
            return Some(Holding::default());
        }
        let mut strongest_first = Attacker::ALL.into_iter().rev();
        let attacker = strongest_first.find(|&attacker| cases.hold_against(attacker, baseline));
        let is_broken = cases
            .up_to(baseline)
            .any(|case| matches!(case.verdict, Verdict::Limit | Verdict::Fail));
        Some(Holding {
            attacker,
            measured: attacker.is_some() || is_broken,
            partly_run: attacker.is_some_and(|held| cases.gaps().any(|gap| gap <= Some(held))),
        })
    }

    pub fn holdings(&self) -> BTreeMap<Guarantee, Holding> {
        let guarantees = BTreeSet::from_iter(self.guarantees().chain(Guarantee::ALL));
        let holding = |guarantee| Some((guarantee, self.holding(guarantee)?));
        guarantees.into_iter().filter_map(holding).collect()
    }
}

impl<'a> Cases<'a> {
    fn of(run: &'a Run, guarantee: Guarantee) -> Self {
        let (results, not_run) = (run.results.iter(), run.not_run.iter());
        Self {
            run,
            guarantee,
            results: results.filter(|case| case.guarantee == guarantee).collect(),
            not_run: not_run.filter(|case| case.guarantee == guarantee).collect(),
        }
    }

    /// The attacker that the guarantee is promised against on every backend. For a guarantee of the
    /// user's own, it is the weakest that a scenario names.
    fn baseline(&self) -> Option<Attacker> {
        let ran = self.results.iter().filter_map(|case| case.attacker());
        let left_out = self.not_run.iter().filter_map(|case| case.attacker());
        self.guarantee.attacker().or(ran.chain(left_out).min())
    }

    fn hold_against(&self, attacker: Attacker, baseline: Attacker) -> bool {
        if self
            .up_to(attacker)
            .any(|case| case.verdict > Verdict::Pass)
        {
            return false;
        }
        let passed_in = self.postures_passed(attacker);
        if attacker <= baseline {
            return !passed_in.is_empty();
        }
        // A stronger claim needs all of its evidence. An unsealed run, for example, probes only the
        // host's own addresses, which shows nothing about the LAN. And only a lab can let an
        // attacker change the guest.
        let mut promised = [Posture::Open, Posture::Closed]
            .into_iter()
            .filter(|&posture| self.guarantee.is_promised_in(posture));
        self.run.mode == Mode::Acceptance
            && promised.all(|posture| passed_in.contains(&posture))
            && self.gaps().all(|gap| gap != Some(attacker))
    }

    /// The results for `attacker`, for a weaker one, and for no named attacker.
    fn up_to(&self, attacker: Attacker) -> impl Iterator<Item = &'a CaseResult> {
        let results = self.results.iter().copied();
        results.filter(move |case| case.attacker() <= Some(attacker))
    }

    /// Lever cannot tell whether a user's scenario really plays its attacker. So its pass counts
    /// only for a guarantee of the user's own.
    fn postures_passed(&self, attacker: Attacker) -> BTreeSet<Posture> {
        self.results
            .iter()
            .filter(|case| case.verdict == Verdict::Pass && case.attacker() == Some(attacker))
            .filter(|case| self.guarantee.is_own() || !self.run.is_own(case))
            .map(|case| case.posture)
            .collect()
    }

    /// The attacker of each case that was left out, or skipped in whole or in part.
    fn gaps(&self) -> impl Iterator<Item = Option<Attacker>> {
        let skipped = self.results.iter().filter(|case| case.has_skipped());
        let left_out = self.not_run.iter().map(|case| case.attacker());
        skipped.map(|case| case.attacker()).chain(left_out)
    }
}
