//! `lever backends`: lists the backends and their latest measurements.

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::json;

use super::TextOrJson;
use super::output::{print, print_text};
use crate::config::BackendKind;
use crate::host::backend;
use crate::report::{self, Matrix, Style, history};
use crate::util::exit::Exit;
use crate::util::text;

#[derive(Args)]
#[command(after_help = "Example:\n  lever backends --format json")]
pub struct BackendsArgs {
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

pub fn run(args: BackendsArgs) -> Result<Exit> {
    let (mut lines, mut json_rows) = (String::new(), Vec::new());
    for &kind in BackendKind::value_variants() {
        let version = backend::installed_version(kind).map_err(|error| format!("{error:#}"));
        let notice = version
            .as_ref()
            .ok()
            .and_then(|version| history::upgrade_notice(&kind.to_string(), version));
        let state = match &version {
            Ok(version) => format!("usable, version {version}"),
            Err(reason) => format!("not usable: {reason}"),
        };
        lines += &format!("{kind:<9} {}\n", text::one_line(&state));
        lines.extend(
            notice
                .iter()
                .map(|notice| format!("{:<9} {}\n", "", text::one_line(notice))),
        );
        json_rows.push(json!({
            "name": kind, "usable": version.is_ok(), "version": version.as_ref().ok(),
            "reason": version.as_ref().err(), "notice": notice,
        }));
    }
    let matrix = Matrix::latest()?;
    match args.format {
        TextOrJson::Text => {
            print_text(&format!("{lines}\n{}", matrix.summary(Style::for_stdout())))?
        }
        TextOrJson::Json => print(&report::json(
            &json!({"backends": json_rows, "matrix": matrix.to_json()}),
        ))?,
    }
    Ok(Exit::Ok)
}
