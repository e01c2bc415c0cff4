//! What `perf` and `plan` are asked about: a collective, its type, and sizes as nccl-tests counts them.

use crate::units;
use anyhow::{Result, ensure};
use dpucoll::{DataType, Op};
use dpucoll_common::types::Kind;
use strum::VariantArray;

#[derive(clap::Args)]
pub struct Workload {
    #[arg(value_parser = units::one_of(Kind::VARIANTS.iter().copied().filter(|kind| !kind.is_point_to_point())))]
    pub collective: Kind,
    /// Bytes in a rank's larger buffer
    #[arg(long, value_delimiter = ',', value_parser = units::size, default_value = "8,1K,64K,1M,16M,64M")]
    sizes: Vec<u64>,
    #[arg(long, value_parser = units::one_of(DataType::documented()), default_value = "f32")]
    pub dtype: DataType,
    #[arg(long, value_parser = units::one_of(Op::VARIANTS.iter().copied()), default_value = "sum")]
    pub op: Op,
    /// Force one of the collective's algorithms, as DPUCOLL_ALGORITHM does
    #[arg(long, value_name = "NAME")]
    algorithm: Option<String>,
}

impl Workload {
    pub fn check(&self) -> Result<()> {
        let Self { collective, dtype, op, .. } = *self;
        ensure!(!collective.reduces() || dtype.supports(op), "{op} is not defined on {dtype}");
        ensure!(!(collective.scans() && op == Op::Average), "{collective} has no {op}");
        self.overrides().parse::<dpucoll_agent::schedule::Overrides>()?;
        Ok(())
    }

    pub fn overrides(&self) -> String {
        let flag = self.algorithm.as_ref().map(|name| format!("{}={name}", self.collective));
        flag.or_else(|| dpucoll_common::launcher::variable("DPUCOLL_ALGORITHM")).unwrap_or_default()
    }

    /// Whether the larger buffer has a block for each rank.
    pub fn is_divided(&self) -> bool {
        use Kind::*;
        !matches!(self.collective, Allreduce | Reduce | Broadcast | Barrier | Scan | Exscan)
    }

    /// For each size, the elements in a block: at least one, unless the size is zero.
    pub fn counts(&self, ranks: u32) -> Vec<u64> {
        let block = self.dtype.size() as u64 * if self.is_divided() { ranks.into() } else { 1 };
        match self.collective {
            Kind::Barrier => vec![0],
            _ => self.sizes.iter().map(|size| (size / block).max((*size > 0).into())).collect(),
        }
    }

    /// Bus bandwidth in GB/s, as nccl-tests defines it.
    pub fn bus_bandwidth(&self, bytes: u64, ranks: u32, seconds: f64) -> f64 {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        let factor = match self.collective {
            Kind::Allreduce => 2.0 * others,
            _ if self.is_divided() => others,
            _ => 1.0,
        };
        factor * bytes as f64 / seconds / 1e9
    }
}
