//! Chooses how many labs to run at once, and how many CPUs each gets.

use crate::config::{BackendKind, Resources};
use crate::measure::lab::seal;

const MOST_BY_DEFAULT: u64 = 4;
/// A lab takes about as long to start as this many cases take to run.
const CASES_FOR_A_JOB: usize = 5;
/// The memory of a lab besides its guest's: QEMU's own, the broker and the runner.
const OVERHEAD_MIB: u64 = 768;

/// The CPUs of a lab for which no config was given. On a small host, one CPU in each of several
/// labs does more work than several CPUs in one lab. The number does not depend on `--jobs`, so
/// every run uses the same boot snapshot.
pub fn lab_cpus(backend: BackendKind) -> u32 {
    if backend == BackendKind::Qemu && host_cpus() < 4 {
        return 1;
    }
    Resources::default().cpus
}

/// Only qemu starts a lab from a snapshot, and only a sealed lab has ports of its own. Anywhere else
/// the default is one job.
pub fn default_jobs(backend: BackendKind, resources: Resources, cases: usize) -> usize {
    let jobs = jobs_that_fit(host_cpus(), available_mib().unwrap_or(0), resources, cases);
    if jobs > 1 && backend == BackendKind::Qemu && seal::test_in_child().is_ok() {
        return jobs;
    }
    1
}

fn jobs_that_fit(cpus: u64, memory_mib: u64, lab: Resources, cases: usize) -> usize {
    let by_cpus = cpus / u64::from(lab.cpus);
    let by_memory = memory_mib / (lab.memory_mib + OVERHEAD_MIB);
    let fit = by_cpus.min(by_memory).min(MOST_BY_DEFAULT) as usize;
    fit.min(cases / CASES_FOR_A_JOB).max(1)
}

fn host_cpus() -> u64 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u64)
}

fn available_mib() -> Option<u64> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let (_, rest) = meminfo.split_once("MemAvailable:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scarcest_of_cpus_memory_and_cases_decides() {
        let lab = Resources {
            cpus: 2,
            memory_mib: 1024,
            ..Resources::default()
        };
        assert_eq!(jobs_that_fit(64, 64_000, lab, 100), 4);
        assert_eq!(jobs_that_fit(6, 64_000, lab, 100), 3);
        assert_eq!(jobs_that_fit(64, 4_000, lab, 100), 2);
        assert_eq!(jobs_that_fit(64, 64_000, lab, 10), 2);
        assert_eq!(jobs_that_fit(1, 0, lab, 1), 1);
    }
}
