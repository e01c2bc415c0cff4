//! Quantities on the command line and in tables.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use dpucoll_common::limits::MAX_BUFFER_BYTES;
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

/// Bytes per second, from `200gbit`, `200Gb/s` or `25GB/s`.
pub fn rate(text: &str) -> Result<f64, String> {
    let expected = || "expected a rate such as 200gbit or 25GB/s".to_owned();
    let amount = text.trim().trim_end_matches("/s").trim_end_matches("ps");
    let bits = ["bit", "Bit", "b"]
        .iter()
        .find_map(|unit| amount.strip_suffix(unit))
        .map(|bits| (bits, 8.0));
    let (amount, per_byte) =
        bits.or(amount.strip_suffix('B').map(|bytes| (bytes, 1.0))).ok_or_else(expected)?;
    parse_size::parse_size(amount)
        .ok()
        .filter(|amount| *amount > 0)
        .map(|amount| amount as f64 / per_byte)
        .ok_or_else(expected)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_says_whether_it_counts_bits_or_bytes() {
        for text in ["200gbit", "200Gbit/s", "200 Gbps", "25GB/s", "25000 MB/s"] {
            assert_eq!(rate(text), Ok(25e9), "{text}");
        }
        assert!(rate("200G").is_err() && rate("0gbit").is_err());
    }
}
