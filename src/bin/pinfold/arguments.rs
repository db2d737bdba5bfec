//! Values that several subcommands take.

use std::time::Duration;

use crate::kit::IO_URING;
use crate::spelling;

/// The RDMA device that a name means, or `None` for an io_uring.
pub(super) fn rdma_device(name: &str) -> Option<&str> {
    let name = name.trim();
    (name.to_lowercase().replace('-', "_") != IO_URING).then_some(name)
}

/// A bare number is seconds, as for `watch` and `vmstat`.
pub(super) fn time(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    spelling::duration(&text).or_else(|_| spelling::duration(&(text + "s")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_read_as_people_type_them() {
        assert_eq!(
            [" IO-uring", "io_uring", "mlx5_0 "].map(rdma_device),
            [None, None, Some("mlx5_0")]
        );
        for typed in ["90", "90 S", " 1m 30s", "1.5m", "90000ms"] {
            assert_eq!(time(typed), Ok(Duration::from_secs(90)), "{typed}");
        }
        assert!(
            ["0", "-1", "soon", ""]
                .iter()
                .all(|typed| time(typed).is_err())
        );
    }
}
