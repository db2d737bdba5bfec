//! The settings of the command's own domains.

use pinfold::Config;

/// The command makes queue pairs on its devices, whatever `PINFOLD_FABRIC` says.
pub fn verbs_config() -> Config {
    let mut config = Config::default();
    config.fabric = Some("verbs".into());
    config
}
