//! The lines of JSON that pass between `lever acceptance` and each of its jobs.

use serde::{Deserialize, Serialize};

use crate::measure::LabOptions;
use crate::policy::Posture;
use crate::results::{CaseResult, Subject};

/// The first request, which starts the lab. The reply is [`Started`].
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub options: LabOptions,
    /// The scenario's id and the posture of each case in the schedule.
    pub chosen: Vec<(String, Posture)>,
    pub each_posture: bool,
    /// The posture of the job's first case.
    pub posture: Posture,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub subject: Subject,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Runs the case with this index. The reply is [`Ran`].
    Run(usize),
    /// Removes the lab. The reply is [`crate::measure::LabOutput`].
    Finish,
}

#[derive(Serialize, Deserialize)]
pub struct Ran {
    pub entries: Vec<CaseResult>,
    pub progress: Vec<String>,
}

/// The reply in place of any other if the job cannot go on. It still answers [`Request::Finish`].
#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub is_bad_input: bool,
}
