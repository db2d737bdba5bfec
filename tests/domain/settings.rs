use std::time::Duration;

use pinfold::{Config, Watch};

fn set(name: &str, value: &str) -> pinfold::Result<Config> {
    let mut config = Config::default();
    config.set(name, value).map(|()| config)
}

#[test]
fn settings_read_as_people_type_them() {
    for text in [
        "64M",
        "64m",
        " 64 MiB ",
        "64mb",
        "65536K",
        "67108864",
        "67_108_864",
        "0.0625G",
    ] {
        assert_eq!(
            set("max_bytes", text).unwrap().max_bytes,
            Some(64 << 20),
            "{text}"
        );
    }
    assert_eq!(
        set(" pinfold_Max-Bytes", "Unlimited\r").unwrap().max_bytes,
        Some(u64::MAX)
    );
    assert_eq!(
        set("MAX_REGIONS", "100k").unwrap().max_regions,
        Some(100_000)
    );
    assert_eq!(
        set("PINFOLD_WATCH", " UFFD").unwrap().watch,
        Some(Watch::Uffd)
    );
    assert_eq!(set("uffd_probe", "No").unwrap().uffd_probe, Some(false));
    assert_eq!(
        set("sweep_interval", "2 S").unwrap().sweep_interval,
        Some(Duration::from_secs(2))
    );
    assert_eq!(set("watch", " ").unwrap(), Config::default());
}

#[test]
fn a_wrong_setting_is_named_with_its_remedy() {
    for (name, value, remedy) in [
        ("watch", "modul", "the nearest is module"),
        ("max_byte", "1", "the nearest is PINFOLD_MAX_BYTES"),
        ("max_bytes", "-1", "64M"),
        ("max_bytes", "1,5G", "64M"),
        ("max_bytes", "99999999999T", "or unlimited"),
        ("max_regions", "1.000", "a whole number"),
        ("max_regions", "64MB", "a whole number"),
        ("kernel_registration", "maybe", "on, off"),
        ("sweep_interval", "250", "with its unit"),
        ("watch", "\u{1b}[2J", "\\u{1b}[2J"),
    ] {
        let error = set(name, value).unwrap_err();
        assert_eq!(error.errno(), libc::EINVAL);
        assert!(error.to_string().contains(remedy), "{error}");
    }
}
