//! Decides which of the chosen cases must run, and which case each job takes next. No I/O.

use super::scenario::Scenario;
use crate::policy::Posture;

/// The cases of one run. A case is known by its index in `chosen`.
#[derive(Clone, Copy)]
pub struct Schedule<'a> {
    pub chosen: &'a [(&'a Scenario, Posture)],
    /// Run a scenario in each posture, even if it says that the posture cannot affect it.
    pub each_posture: bool,
}

impl Schedule<'_> {
    /// The earlier case whose result also counts for this one, if there is one.
    pub fn measured_by(&self, index: usize) -> Option<usize> {
        let (scenario, _) = self.chosen[index];
        if self.each_posture || !scenario.any_posture {
            return None;
        }
        self.chosen[..index]
            .iter()
            .position(|(earlier, _)| earlier.id == scenario.id)
    }

    /// The cases that run in a lab. A self-test also needs a case that another one measures, if
    /// a sabotage applies only in that case's posture.
    pub fn cases_to_run(&self, self_test: bool) -> Vec<usize> {
        let must_run = |&index: &usize| {
            let Some(earlier) = self.measured_by(index) else {
                return true;
            };
            let ((scenario, posture), (_, other)) = (self.chosen[index], self.chosen[earlier]);
            let only_here =
                |postures: &[_]| postures.contains(&posture) && !postures.contains(&other);
            self_test
                && scenario
                    .sabotage
                    .iter()
                    .any(|sabotage| only_here(&sabotage.postures))
        };
        (0..self.chosen.len()).filter(must_run).collect()
    }

    /// Removes the next case for the job with this number from `waiting`.
    ///
    /// Jobs with an odd number start with the cases that boot the VM, so that no job is left with a
    /// long case at the end, and then take the closed posture. The others start with the open
    /// posture. So a job seldom has to switch posture.
    pub fn take_next(&self, waiting: &mut Vec<usize>, job: usize) -> Option<usize> {
        let rank = |position: &usize| {
            let (scenario, posture) = self.chosen[waiting[*position]];
            (
                !scenario.is_slow(),
                !scenario.is_slow() && posture == Posture::Open,
            )
        };
        let mut positions = 0..waiting.len();
        let position = if job % 2 == 1 {
            positions.min_by_key(rank)
        } else {
            positions.next()
        }?;
        Some(waiting.remove(position))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::scenario::{self, Selection};

    #[test]
    fn each_case_is_taken_once_or_has_the_result_of_its_scenario_in_the_other_posture() {
        let scenarios = scenario::load(&[]).unwrap();
        let chosen = Selection::default().apply(&scenarios).unwrap();
        for (each_posture, jobs) in [(false, 1), (false, 3), (true, 2)] {
            let schedule = Schedule {
                chosen: &chosen,
                each_posture,
            };
            let mut waiting = schedule.cases_to_run(false);
            let mut turns = (0..jobs).cycle();
            let taken = Vec::from_iter(std::iter::from_fn(|| {
                schedule.take_next(&mut waiting, turns.next()?)
            }));
            assert_eq!(taken.len() == chosen.len(), each_posture);
            for (index, (scenario, _)) in chosen.iter().enumerate() {
                let measured = schedule.measured_by(index).unwrap_or(index);
                assert_eq!(taken.iter().filter(|&&taken| taken == measured).count(), 1);
                assert_eq!(chosen[measured].0.id, scenario.id);
                assert!(measured == index || scenario.any_posture);
            }
        }
    }

    #[test]
    fn a_self_test_leaves_out_no_sabotage() {
        let scenarios = scenario::load(&[]).unwrap();
        let chosen = Selection::default().apply(&scenarios).unwrap();
        let schedule = Schedule {
            chosen: &chosen,
            each_posture: false,
        };
        let cases = Vec::from_iter(
            schedule
                .cases_to_run(true)
                .into_iter()
                .map(|index| chosen[index]),
        );
        for (scenario, _) in &chosen {
            for sabotage in &scenario.sabotage {
                let runs_it = |(other, posture): &(&Scenario, _)| {
                    other.id == scenario.id && sabotage.postures.contains(posture)
                };
                assert!(cases.iter().any(runs_it), "{}", sabotage.name);
            }
        }
    }
}
