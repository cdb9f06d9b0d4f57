//! Chooses the scenarios and postures to run, from the flags of `lever acceptance`.

use super::{Name, Need, Scenario, Suite, both_postures};
use crate::policy::Posture;
use crate::util::exit::BadInput;
use crate::util::text;

/// The default selection is every scenario.
#[derive(Default)]
pub struct Selection {
    /// Only the gate, and the user's own scenarios.
    pub quick: bool,
    /// Glob patterns for scenario ids and guarantees.
    pub only: Vec<String>,
    pub posture: Option<Posture>,
    pub lan_target: bool,
}

impl Selection {
    /// The scenarios that match any of the patterns, or all of them if there is no pattern.
    pub fn only<'a>(
        patterns: &[String],
        scenarios: &'a [Scenario],
    ) -> Result<Vec<&'a Scenario>, BadInput> {
        let mut chosen = Vec::from_iter(scenarios);
        let mut matched = Vec::new();
        for pattern in patterns {
            let everything = Vec::from_iter(scenarios.iter().map(|scenario| &*scenario.id));
            let hint = format!("choose from {}", everything.join(", "));
            matched.extend(matching_ids(pattern, &chosen, &hint)?);
        }
        chosen.retain(|scenario| patterns.is_empty() || matched.contains(&&scenario.id));
        Ok(chosen)
    }

    /// Returns each selected scenario with each of its selected postures, in the order to run them.
    pub fn apply<'a>(
        &self,
        scenarios: &'a [Scenario],
    ) -> Result<Vec<(&'a Scenario, Posture)>, BadInput> {
        let candidates: Vec<_> = scenarios
            .iter()
            .filter(|scenario| self.lan_target || !scenario.needs.contains(&Need::LanTarget))
            .collect();
        let mut matched = Vec::new();
        for pattern in &self.only {
            matched.extend(matching_ids(pattern, &candidates, "`--list` shows them")?);
        }
        let mut chosen = Vec::new();
        for posture in both_postures() {
            if self.posture.is_some_and(|only| only != posture) {
                continue;
            }
            for &scenario in &candidates {
                if self.includes(scenario, &matched) && scenario.postures.contains(&posture) {
                    chosen.push((scenario, posture));
                }
            }
        }
        if chosen.is_empty() {
            return Err(BadInput::new(
                "none of the selected scenarios runs in that posture; leave out --posture",
            ));
        }
        chosen.sort_by_key(|(scenario, _)| scenario.is_slow());
        Ok(chosen)
    }

    /// `matched` are the ids that match `--only`.
    fn includes(&self, scenario: &Scenario, matched: &[&Name]) -> bool {
        if scenario.needs.contains(&Need::LanTarget) {
            return self.lan_target;
        }
        if !self.only.is_empty() {
            return matched.contains(&&scenario.id);
        }
        !self.quick || scenario.suite == Suite::Gate || !scenario.built_in
    }
}

/// The ids of the scenarios whose id or guarantee matches the pattern. No match is an error.
fn matching_ids<'a>(
    pattern: &str,
    scenarios: &[&'a Scenario],
    hint: &str,
) -> Result<Vec<&'a Name>, BadInput> {
    let glob = globset::Glob::new(pattern)
        .map_err(|error| BadInput::new(format!("--only: {error}")))?
        .compile_matcher();
    let ids: Vec<_> = scenarios
        .iter()
        .filter(|scenario| {
            glob.is_match(&*scenario.id) || glob.is_match(scenario.guarantee.to_string())
        })
        .map(|scenario| &scenario.id)
        .collect();
    if !ids.is_empty() {
        return Ok(ids);
    }
    let hint = match text::nearest(pattern, scenarios.iter().map(|scenario| &*scenario.id)) {
        Some(id) => format!("did you mean `{id}`?"),
        None => hint.to_owned(),
    };
    Err(BadInput::new(format!(
        "--only {pattern} matches no scenario of this backend; {hint}"
    )))
}
