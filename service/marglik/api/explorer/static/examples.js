// The example studies. One with `parameters` is evaluated at them when opened; the others are fitted.

export const EXAMPLES = [
  {
    name: "ECG trial",
    file: "ecg.csv",
    about:
      "A crossover trial: 67 patients each took a drug and a placebo, and the response is an abnormal ECG " +
      "(Jones and Kenward, 1989).",
    model: { formula: "response ~ treatment + period + (1 | id)", family: "binomial" },
  },
  {
    name: "Seizure counts",
    file: "seizures.csv",
    about: "Simulated data: seizures of 60 patients, on a drug or a control, counted at five visits.",
    model: { formula: "seizures ~ week * arm + (1 | id)", family: "poisson" },
    view: { by: "arm", term: "week:armdrug" },
  },
  {
    name: "Oral doses",
    file: "oral_doses.csv",
    about: "Simulated data: the concentration of a drug in 24 subjects, over the day after one oral dose.",
    model: {
      formula:
        "DV ~ pk1(ka = exp(lka),\n  cl = exp(lcl) * (WT/70)^0.75,\n  v = exp(lv) * WT/70)\n  ~ (lka + lcl + lv || ID)",
      family: "gaussian",
      residual_error: "proportional",
    },
    parameters: {
      lka: 0.44,
      lcl: 1.06,
      lv: 3.4,
      "cv(residual)": 0.13,
      "sd(lka|ID)": 0.55,
      "sd(lcl|ID)": 0.25,
      "sd(lv|ID)": 0.22,
    },
  },
];
