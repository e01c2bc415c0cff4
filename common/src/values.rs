//! Settings' sizes, durations, rates and permissions, as people write them.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use std::time::Duration;

/// Units are powers of 1024, however they are spelt: `256K`, `256KiB` and `256 kB` are the same.
pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let text = String::deserialize(deserializer)?;
    parse_size(&text).ok_or_else(|| {
        D::Error::custom(format!("expected a size such as \"256KiB\", found {text:?}"))
    })
}

pub fn parse_size(text: &str) -> Option<usize> {
    parse_size::Config::new().with_binary().parse_size(text.trim()).ok().map(|size| size as usize)
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    let expected = |_| {
        D::Error::custom(format!(
            "expected a duration with a unit, such as \"5s\" or \"50us\", found {text:?}"
        ))
    };
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(expected)
}

pub fn some_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    duration(from).map(Some)
}

/// In decimal, or in hexadecimal after `0x`.
pub fn some_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u16>, D::Error> {
    let text = String::deserialize(deserializer)?.trim().to_lowercase();
    let key = text.strip_prefix("0x").map_or(text.parse(), |hex| u16::from_str_radix(hex, 16));
    key.map(Some)
        .map_err(|_| D::Error::custom(format!("expected a key such as \"0x8001\", found {text:?}")))
}

/// Only the permissions that make sense for a socket, so that a decimal number is never misread.
pub fn mode<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    // TOML's own 0o660 arrives in decimal.
    match String::deserialize(deserializer)?.trim().trim_start_matches(['0', 'o', 'O']) {
        "600" | "384" => Ok(0o600),
        "660" | "432" => Ok(0o660),
        "666" | "438" => Ok(0o666),
        other => Err(D::Error::custom(format!(
            "expected \"0600\", \"0660\" or \"0666\", found {other:?}"
        ))),
    }
}

/// The `config` crate would round a fraction, and take `true` for 1.
pub fn whole<'de, D: Deserializer<'de>, T: std::str::FromStr>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = String::deserialize(deserializer)?;
    text.trim()
        .parse()
        .map_err(|_| D::Error::custom(format!("expected a whole number, found {text:?}")))
}

pub fn some_whole<'de, D: Deserializer<'de>, T: std::str::FromStr>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    whole(deserializer).map(Some)
}

/// One of an enum's names. Unlike the `config` crate's error, serde's lists them.
pub fn named<'de, D: Deserializer<'de>, T: serde::de::DeserializeOwned>(
    deserializer: D,
) -> Result<T, D::Error> {
    T::deserialize(serde::de::value::StringDeserializer::new(
        String::deserialize(deserializer)?.trim().to_lowercase(),
    ))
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

pub fn some_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let text = String::deserialize(deserializer)?;
    rate(&text)
        .map(Some)
        .map_err(|expected| D::Error::custom(format!("{expected}, found {text:?}")))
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
