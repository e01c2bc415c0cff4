//! Long lists in a few bytes. A team's ranks are nearly always dealt to its nodes evenly, and a cluster's
//! addresses count up, so a roster's size follows the gaps in them and not the number of nodes.

use super::names::Peer;
use dpucoll_common::limits::MAX_RANKS;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

fn check_length<E: Error>(runs: impl Iterator<Item = u64>) -> Result<usize, E> {
    match runs.fold(0, u64::saturating_add) {
        length if length <= 2 * u64::from(MAX_RANKS) => Ok(length as usize),
        length => Err(E::custom(format_args!("a list of {length} is too long"))),
    }
}

/// Each run is `[first, count, repeats]`: `count` consecutive numbers, each `repeats` times.
pub mod numbers {
    use super::*;
    use bytemuck::Pod;

    pub fn serialize<T: Pod, S: Serializer>(numbers: &[T], to: S) -> Result<S::Ok, S::Error> {
        let mut runs: Vec<[u32; 3]> = Vec::new();
        for alike in bytemuck::cast_slice::<_, u32>(numbers).chunk_by(|a, b| a == b) {
            let (number, repeats) = (alike[0], alike.len() as u32);
            match runs.last_mut() {
                Some([first, count, each])
                    if (first.wrapping_add(*count), *each) == (number, repeats) =>
                {
                    *count += 1
                }
                _ => runs.push([number, 1, repeats]),
            }
        }
        runs.serialize(to)
    }

    pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
        let runs = Vec::<[u32; 3]>::deserialize(from)?;
        let lengths = runs.iter().map(|run| u64::from(run[1]) * u64::from(run[2].max(1)));
        let mut numbers = Vec::with_capacity(check_length(lengths)?);
        for [first, count, repeats] in runs {
            for number in (0..count).map(|step| bytemuck::cast::<u32, T>(first.wrapping_add(step)))
            {
                numbers.extend(std::iter::repeat_n(number, repeats as usize));
            }
        }
        Ok(numbers)
    }
}

/// Each run is `[first, count]`, in which the last number of the host's name or address counts up.
pub mod addresses {
    use super::*;

    /// Keeps leading zeros. `false` for a host with no number.
    fn count_up(address: &mut String) -> bool {
        let host = &address[..address.rfind(':').unwrap_or(0)];
        let Some(mut at) = host.rfind(|letter: char| letter.is_ascii_digit()) else { return false };
        loop {
            let digit = address.as_bytes()[at];
            let next = if digit == b'9' { '0' } else { char::from(digit + 1) };
            address.replace_range(at..=at, next.encode_utf8(&mut [0]));
            match at.checked_sub(1).filter(|left| address.as_bytes()[*left].is_ascii_digit()) {
                _ if digit != b'9' => return true,
                Some(left) => at = left,
                None => break address.insert(at, '1'),
            }
        }
        true
    }

    pub fn serialize<S: Serializer>(addresses: &[Peer], to: S) -> Result<S::Ok, S::Error> {
        let (mut runs, mut last) = (Vec::<(&str, u32)>::new(), String::new());
        for address in addresses {
            match runs.last_mut().filter(|_| count_up(&mut last) && last == **address) {
                Some((_, count)) => *count += 1,
                None => {
                    runs.push((address, 1));
                    (**address).clone_into(&mut last);
                }
            }
        }
        runs.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Peer>, D::Error> {
        let runs = Vec::<(String, u32)>::deserialize(from)?;
        let mut addresses = Vec::with_capacity(check_length(runs.iter().map(|run| run.1.into()))?);
        for (mut address, count) in runs {
            dpucoll_common::team::check_address(&address).map_err(D::Error::custom)?;
            for _ in 0..count {
                addresses.push(Peer::from(&*address));
                count_up(&mut address);
            }
        }
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Lists(#[serde(with = "numbers")] Vec<u32>, #[serde(with = "addresses")] Vec<Peer>);

    fn encoded(lists: Lists) -> String {
        let text = serde_json::to_string(&lists).unwrap();
        assert_eq!(serde_json::from_str::<Lists>(&text).unwrap(), lists);
        text
    }

    #[test]
    fn regular_lists_take_a_few_bytes_and_any_list_comes_back_whole() {
        let names = (8..1200).map(|n| format!("dpu{n:03}-ib.site:7460").into()).collect();
        let text = encoded(Lists((0..32768).map(|rank| rank / 8).collect(), names));
        assert_eq!(text, r#"[[[0,4096,8]],[["dpu008-ib.site:7460",1192]]]"#);

        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let numbers = (0..rng.usize(..30)).map(|_| rng.u32(..4).wrapping_sub(1)).collect();
            let mut address = |_| {
                let (n, port) = (rng.u32(7..12), rng.u32(1..3));
                let forms =
                    [format!("10.0.0.{n}"), format!("[fe80::{n}]"), format!("n{n:02}"), "a".into()];
                Peer::from(format!("{}:{port}", forms[rng.usize(..8).min(3)]))
            };
            encoded(Lists(numbers, (0..40).map(&mut address).collect()));
        }
    }

    #[test]
    fn a_short_message_cannot_ask_for_a_long_list() {
        for text in
            ["[[[0,4000000000,1]],[]]", "[[[0,4000000000,0]],[]]", r#"[[],[["n1:1",4000000000]]]"#]
        {
            assert!(
                serde_json::from_str::<Lists>(text).unwrap_err().to_string().contains("too long")
            );
        }
    }
}
