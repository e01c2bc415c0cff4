//! Quantities on the command line and in tables.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use dpucoll_common::limits::MAX_BUFFER_BYTES;
pub use dpucoll_common::values::rate;
use std::fmt::Display;
use std::str::FromStr;

/// `16M`, `16MiB` and `16 MB` are all 16 × 2²⁰, as in nccl-tests.
pub fn size(text: &str) -> Result<u64, String> {
    let size = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
        .ok()
        .filter(|size| *size <= MAX_BUFFER_BYTES);
    size.ok_or_else(|| "expected a size such as 8, 64K or 16M, of at most 256T".into())
}

/// Parses one of `values`, and lists them in help and in errors.
pub fn one_of<T>(values: impl IntoIterator<Item = T>) -> impl TypedValueParser<Value = T>
where
    T: Display + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(values.into_iter().map(|value| value.to_string()))
        .try_map(|name| name.parse::<T>())
}

pub fn show_size(bytes: u64) -> String {
    let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, shift)| bytes > 0 && bytes.trailing_zeros() >= *shift) {
        Some((unit, shift)) => format!("{} {unit}", bytes >> shift),
        None => format!("{bytes} B"),
    }
}
