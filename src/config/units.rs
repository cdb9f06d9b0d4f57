//! Parses and formats durations, sizes and counts.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::findings::quoted;

const SECOND: u128 = 1_000_000_000;
const NANOS: [(&str, u128); 9] = [
    ("d", 86_400 * SECOND),
    ("h", 3_600 * SECOND),
    ("m", 60 * SECOND),
    ("s", SECOND),
    ("ms", 1_000_000),
    ("us", 1_000),
    ("ns", 1),
    ("µs", 1_000),
    ("μs", 1_000),
];

/// Reads a duration such as `90s`, `1h30m`, `1.5h` or `2d`. The error names the fix.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let malformed = || {
        format!(
            "{} is not a duration; write one like 90s, 10m, 1h30m or 2d",
            quoted(text)
        )
    };
    let mut rest = text.trim();
    if rest.starts_with('-') {
        return Err(format!(
            "{} is negative; remove the minus sign",
            quoted(text)
        ));
    } else if rest == "0" {
        return Ok(Duration::ZERO);
    }
    rest = rest.strip_prefix('+').unwrap_or(rest);
    let mut nanos = 0u128;
    loop {
        let (number, after) = split_number(rest);
        let (unit, after) = after.split_at(
            after
                .find(|c: char| !c.is_alphabetic())
                .unwrap_or(after.len()),
        );
        // Units ignore letter case, except that `M` is refused because it could mean months.
        let known = NANOS
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(unit) && unit != "M");
        let part = known
            .and_then(|(_, scale)| scaled(number, *scale))
            .ok_or_else(malformed)?;
        nanos = nanos.saturating_add(part);
        rest = after.trim_start();
        if rest.is_empty() {
            let nanos = u64::try_from(nanos)
                .map_err(|_| format!("{} is too long; shorten it", quoted(text)))?;
            return Ok(Duration::from_nanos(nanos));
        }
    }
}

/// Writes a duration in hours and smaller units, as [`parse_duration`] reads it.
pub fn show_duration(duration: Duration) -> String {
    let mut rest = duration.as_nanos();
    let mut shown = String::new();
    for (unit, scale) in &NANOS[1..] {
        if rest >= *scale {
            shown += &format!("{}{unit}", rest / scale);
            rest %= scale;
        }
    }
    if shown.is_empty() {
        "0s".to_owned()
    } else {
        shown
    }
}

/// Reads a size such as `24GiB` as MiB. As in Lima and QEMU, `G` and `GB` are binary units too.
pub fn parse_mib(text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    let (number, unit) = split_number(text.trim());
    let scale = match unit.to_ascii_lowercase().as_str() {
        "m" | "mb" | "mi" | "mib" => Some(1),
        "g" | "gb" | "gi" | "gib" => Some(1 << 10),
        "t" | "tb" | "ti" | "tib" => Some(1 << 20),
        _ => None,
    };
    let mib = scale
        .and_then(|scale| scaled(number, scale))
        .ok_or_else(|| {
            format!(
                "{} is not a size; write one with its unit, like 4GiB or 1536MiB",
                quoted(text)
            )
        })?;
    u64::try_from(mib)
        .ok()
        .filter(|mib| range.contains(mib))
        .ok_or_else(|| {
            let (least, most) = (show_mib(*range.start()), show_mib(*range.end()));
            format!("{} is out of range; use {least} to {most}", quoted(text))
        })
}

pub fn show_mib(mib: u64) -> String {
    if mib.is_multiple_of(1024) {
        format!("{}GiB", mib / 1024)
    } else {
        format!("{mib}MiB")
    }
}

pub fn parse_cpus(text: &str) -> Result<u32, String> {
    let cpus = parse_integer(text).filter(|cpus| (1..=256).contains(cpus));
    cpus.ok_or_else(|| {
        format!(
            "{} is not a valid number of CPUs; use a number from 1 to 256",
            quoted(text)
        )
    })
}

/// Reads a share of CPUs, such as `1.5` or `500m`, in thousandths of a CPU.
pub fn parse_millicpus(text: &str) -> Result<u32, String> {
    let millicpus = match split_number(text.trim()) {
        (number, "") => scaled(number, 1000),
        (number, "m") => scaled(number, 1),
        _ => None,
    };
    let millicpus = millicpus.and_then(|count| u32::try_from(count).ok());
    millicpus.filter(|&count| count >= 10).ok_or_else(|| {
        format!(
            "{} is not a share of CPUs; write one like 1.5 or 500m, and at least 10m",
            quoted(text)
        )
    })
}

/// Refuses a leading zero, because YAML 1.1 and 1.2 disagree on whether it means octal.
pub fn parse_integer<T: std::str::FromStr>(text: &str) -> Option<T> {
    Some(text.trim())
        .filter(|text| !text.starts_with('0'))?
        .parse()
        .ok()
}

fn split_number(text: &str) -> (&str, &str) {
    let (number, rest) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    (number, rest.trim_start())
}

/// Multiplies a decimal number by `scale`, rounding down.
fn scaled(number: &str, scale: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.checked_mul(scale)? / 10u128.checked_pow(fraction.len().try_into().ok()?)?)
}
