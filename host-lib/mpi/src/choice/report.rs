//! What `DPUCOLL_MPI_REPORT=1` prints, from every rank's profile.

use super::profile::{Measured, Sort, Totals};
use super::table::Bytes;
use crate::call::{Reason, Runner};
use crate::host::{self, ABI, array, out};
use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

/// Below this share of the wall time, even a free collective would hardly show.
const WORTHWHILE_PERCENT: f64 = 5.0;

/// Every rank calls this, and rank 0 prints.
pub fn print(own: &Measured) {
    let (rank, size) = host::place(ABI.world);
    let mut own = serde_json::to_vec(own).unwrap_or_default();
    let (mut len, mut lens) = (own.len() as i32, vec![0i32; size as usize]);
    host!("Gather", out(&mut len), 4, ABI.byte, array(&mut lens), 4, ABI.byte, 0, ABI.world);
    let mut places: Vec<_> =
        lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
    let mut all = vec![0u8; lens.iter().map(|len| *len as usize).sum()];
    host!(
        "Gatherv",
        array(&mut own),
        len,
        ABI.byte,
        array(&mut all),
        array(&mut lens),
        array(&mut places),
        ABI.byte,
        0,
        ABI.world
    );
    if rank == 0 {
        let ranks: Vec<Measured> =
            serde_json::Deserializer::from_slice(&all).into_iter().map_while(Result::ok).collect();
        let _ = std::io::stderr().write_all([fates(&ranks), times(&ranks)].concat().as_bytes());
    }
}

/// The first line counts rank 0's calls. Each of the rest counts those of the rank that made the most.
fn fates(ranks: &[Measured]) -> String {
    let first = |passed: bool| -> u64 {
        let own = ranks.iter().take(1).flat_map(|rank| &rank.totals);
        own.filter(|(sort, _)| sort.taker.is_err() == passed).map(|(_, totals)| totals.calls).sum()
    };
    let mut by_rank = BTreeMap::<_, Vec<u64>>::new();
    for (index, rank) in ranks.iter().enumerate() {
        for (sort, totals) in &rank.totals {
            by_rank.entry((sort.taker, &sort.function)).or_insert_with(|| vec![0; ranks.len()])
                [index] += totals.calls;
        }
    }
    let mut text = format!("dpucoll: offloaded {}, passed {}\n", first(false), first(true));
    for ((taker, function), counts) in by_rank {
        let fate = taker
            .map_or_else(|reason| format!("left to MPI: {reason}"), |runner| runner.to_string());
        text += &format!("  {:>9} MPI_{function:<22} {fate}\n", counts.iter().max().unwrap_or(&0));
    }
    text
}

fn times(ranks: &[Measured]) -> String {
    let exposed = |ranks: &[Measured], counts: fn(&Sort) -> bool| -> Duration {
        ranks
            .iter()
            .flat_map(|rank| &rank.totals)
            .filter(|(sort, _)| counts(sort))
            .map(|(_, totals)| totals.exposed)
            .sum()
    };
    let wall = |ranks: &[Measured]| ranks.iter().map(|rank| rank.wall).sum::<Duration>();
    let percent =
        |ranks: &[Measured], counts| 100.0 * exposed(ranks, counts).div_duration_f64(wall(ranks));
    let mean = |total: Duration| total.as_secs_f64() / ranks.len() as f64;
    let each = ranks.chunks(1).map(|rank| percent(rank, |_| true)).enumerate();
    let (slowest, most) = each.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    let mut text = format!(
        "dpucoll: collectives took {:.3} s of {:.3} s, or {:.1}%, as a mean of {} ranks; on rank {slowest}, {most:.1}%\n",
        mean(exposed(ranks, |_| true)),
        mean(wall(ranks)),
        percent(ranks, |_| true),
        ranks.len(),
    );

    let mut rows = BTreeMap::<_, Totals>::new();
    for (sort, totals) in ranks.iter().flat_map(|rank| &rank.totals) {
        let by = match sort.taker {
            Err(_) => "MPI",
            Ok(Runner::Agent) => "agent",
            Ok(Runner::LeadersOverAgent | Runner::Pooled) => "both",
            Ok(Runner::Ranks | Runner::LeadersOverHost | Runner::GatherOverHost) => "ranks",
        };
        let row = rows.entry((sort.name, !sort.is_blocking, sort.size, by)).or_default();
        (row.calls, row.bytes) = (row.calls + totals.calls, row.bytes.saturating_add(totals.bytes));
        (row.exposed, row.hidden) = (row.exposed + totals.exposed, row.hidden + totals.hidden);
    }
    text += "  collective           form         size from  run by  calls, all ranks         bytes  exposed s  hidden s\n";
    for ((name, is_nonblocking, size, by), Totals { calls, bytes, exposed, hidden }) in rows {
        let form = if is_nonblocking { "nonblocking" } else { "blocking" };
        let (size, exposed, hidden) = (Bytes(size), mean(exposed), mean(hidden));
        text += &format!(
            "  {name:<20} {form:<12} {size:>9}  {by:<6} {calls:>17} {bytes:>13} {exposed:>10.4} {hidden:>9.4}\n"
        );
    }

    let is_idle =
        |(sort, _): &(Sort, Totals)| matches!(sort.taker, Err(Reason::Off | Reason::NoAgent));
    if ranks.iter().flat_map(|rank| &rank.totals).any(is_idle) {
        let share = 100.0 * transfer_at_most(ranks).as_secs_f64() / mean(wall(ranks));
        let advice = if share >= WORTHWHILE_PERCENT { "should pay" } else { "would not pay" };
        text += &format!(
            "dpucoll: offloading {advice}: the calls that `auto` would take are at most {share:.1}% of the wall time, apart from waiting for late ranks\n"
        );
    }
    text
}

/// Of the calls that `auto` would take. What a rank has spent on a sort of call beyond the quickest rank was waiting.
fn transfer_at_most(ranks: &[Measured]) -> Duration {
    let mut least = BTreeMap::<_, Duration>::new();
    for (sort, totals) in
        ranks.iter().flat_map(|rank| &rank.totals).filter(|(sort, _)| sort.would_gain)
    {
        least
            .entry(sort)
            .and_modify(|time| *time = totals.exposed.min(*time))
            .or_insert(totals.exposed);
    }
    least.into_values().sum()
}
