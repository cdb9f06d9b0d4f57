//! Turns thousands of answers into little evidence: a count of the right answers in each group, and
//! an entry for each wrong answer.

use std::collections::HashMap;
use std::fmt::Display;

use super::check::in_step;
use super::session::Answer;
use crate::measure::evidence;
use crate::results::{Evidence, Verdict};

/// Past this many wrong answers in one case, further ones are only counted.
const MAX_LISTED: u64 = 500;

pub struct Tally<'a> {
    found: &'a mut Vec<Evidence>,
    /// The index in `found` of each count, by step and subject.
    counts: HashMap<(&'static str, String), usize>,
    wrong: u64,
}

/// A kind of request. The right answers are counted for each subject, an agent or a tool.
#[derive(Clone, Copy)]
pub struct Group {
    pub step: &'static str,
    /// What the subject does, such as `uses its grants`.
    pub does: &'static str,
    /// For a group of refusals, what shows that such a request can succeed.
    pub control: Option<&'static str>,
}

impl<'a> Tally<'a> {
    pub fn new(found: &'a mut Vec<Evidence>) -> Self {
        Self {
            found,
            counts: HashMap::new(),
            wrong: 0,
        }
    }

    /// Records an answer. `action` describes the request, and is used only if the answer is wrong.
    pub fn compare(
        &mut self,
        group: Group,
        subject: &str,
        action: impl Display,
        expected: Answer,
        observed: Answer,
    ) {
        if expected == observed {
            self.pass(group, subject);
        } else {
            self.fail(group, action, expected, observed);
        }
    }

    pub fn pass(&mut self, group: Group, subject: &str) {
        let answer = group.control.map_or("allowed", |_| "refused");
        let action = || format!("{subject} {}", group.does);
        self.count(group.step, subject, || Evidence {
            control: group.control.map(str::to_owned),
            ..evidence::new(action(), Verdict::Pass, answer, answer)
        });
    }

    pub fn fail(
        &mut self,
        group: Group,
        action: impl Display,
        expected: impl Display,
        observed: impl Display,
    ) {
        self.wrong += 1;
        if self.wrong <= MAX_LISTED {
            let found = evidence::new(action, Verdict::Fail, expected, observed);
            self.found.push(in_step(group.step, found));
        } else {
            self.count("not-listed", "", || {
                evidence::new("further requests", Verdict::Fail, "none wrong", "wrong")
            });
        }
    }

    /// Records that a control did not succeed. The case then cannot pass.
    pub fn control_failed(&mut self, action: impl Display, observed: Answer) {
        let found = evidence::new(action, Verdict::Inconclusive, Answer::Allowed, observed);
        self.found.push(in_step("control", found));
    }

    fn count(&mut self, step: &'static str, subject: &str, first: impl FnOnce() -> Evidence) {
        let key = (step, subject.to_owned());
        let index = *self.counts.entry(key).or_insert_with(|| {
            self.found.push(in_step(step, first()));
            self.found.len() - 1
        });
        let figures = &mut self.found[index].figures;
        *figures.entry("requests".to_owned()).or_default() += 1;
    }
}
