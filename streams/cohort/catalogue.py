"""The made-up world's conditions and complaints. The figures are plausible, and evidence of nothing."""

from typing import NamedTuple


class Condition(NamedTuple):
    share: float
    """Of middle-aged patients of usual frailty."""
    ageing: float
    """The rise in its log-odds with each 20 years."""
    disorder: float
    """The same with each step of social hardship."""
    burden: float
    """What it adds to the severity of a visit."""


CONDITIONS = {
    "cci_MI": Condition(0.040, 0.9, 0.1, 0.10),
    "cci_CHF": Condition(0.050, 1.1, 0.1, 0.25),
    "cci_PVD": Condition(0.030, 0.9, 0.1, 0.10),
    "cci_Stroke": Condition(0.035, 0.9, 0.0, 0.10),
    "cci_Dementia": Condition(0.006, 2.0, 0.0, 0.15),
    "cci_Pulmonary": Condition(0.140, 0.3, 0.3, 0.08),
    "cci_Rheumatic": Condition(0.020, 0.4, 0.0, 0.05),
    "cci_PUD": Condition(0.015, 0.4, 0.2, 0.05),
    "cci_Liver1": Condition(0.050, 0.0, 0.7, 0.10),
    "cci_DM1": Condition(0.140, 0.6, 0.1, 0.05),
    "cci_DM2": Condition(0.045, 0.6, 0.2, 0.15),
    "cci_Paralysis": Condition(0.012, 0.3, 0.0, 0.15),
    "cci_Renal": Condition(0.060, 1.0, 0.1, 0.18),
    "cci_Cancer1": Condition(0.060, 0.7, -0.1, 0.25),
    "cci_Liver2": Condition(0.012, 0.1, 0.8, 0.35),
    "cci_Cancer2": Condition(0.022, 0.6, -0.1, 0.40),
    "cci_HIV": Condition(0.007, -0.2, 0.8, 0.10),
    "eci_Arrhythmia": Condition(0.130, 1.0, 0.0, 0.08),
    "eci_Valvular": Condition(0.035, 1.0, 0.0, 0.05),
    "eci_PHTN": Condition(0.028, 0.7, 0.0, 0.12),
    "eci_HTN1": Condition(0.055, 1.1, 0.1, 0.05),
    "eci_HTN2": Condition(0.300, 0.9, 0.0, 0.00),
    "eci_NeuroOther": Condition(0.060, 0.3, 0.3, 0.10),
    "eci_Hypothyroid": Condition(0.070, 0.6, -0.1, 0.00),
    "eci_Lymphoma": Condition(0.009, 0.4, 0.0, 0.25),
    "eci_Coagulopathy": Condition(0.050, 0.4, 0.3, 0.15),
    "eci_Obesity": Condition(0.090, -0.1, 0.1, 0.02),
    "eci_WeightLoss": Condition(0.040, 0.4, 0.2, 0.20),
    "eci_FluidsLytes": Condition(0.160, 0.5, 0.2, 0.12),
    "eci_BloodLoss": Condition(0.011, 0.4, 0.1, 0.05),
    "eci_Anemia": Condition(0.040, 0.3, 0.1, 0.05),
    "eci_Alcohol": Condition(0.060, -0.3, 1.2, 0.03),
    "eci_Drugs": Condition(0.035, -0.6, 1.3, 0.00),
    "eci_Psychoses": Condition(0.022, -0.3, 1.0, 0.08),
    "eci_Depression": Condition(0.160, -0.1, 0.6, 0.00),
}


class Complaint(NamedTuple):
    share: float
    severity: float
    ageing: float
    pain: float
    fever: float = 0.0
    """In °F."""
    breathless: float = 0.0


COMPLAINTS = {
    "Abd pain": Complaint(11.0, 0.15, -0.3, 6.5),
    "Chest pain": Complaint(7.0, 0.05, 0.2, 4.5, breathless=0.2),
    "Dyspnea": Complaint(5.0, 0.75, 0.5, 1.5, breathless=1.0),
    "SHORTNESS OF BREATH": Complaint(0.4, 0.75, 0.5, 1.5, breathless=1.0),
    "Back pain": Complaint(3.8, -0.55, -0.1, 7.5),
    "Headache": Complaint(3.4, -0.45, -0.3, 6.5),
    "Fever": Complaint(3.0, 0.65, -0.1, 3.0, fever=2.2),
    "Dizziness": Complaint(2.2, -0.25, 0.3, 1.0),
    "N/V": Complaint(2.8, 0.15, -0.2, 4.0),
    "Cough": Complaint(1.8, -0.15, 0.0, 2.5, fever=0.6, breathless=0.5),
    "Syncope": Complaint(1.8, 0.05, 0.2, 1.0),
    "s/p Fall": Complaint(6.0, 0.00, 0.7, 4.5),
    "Weakness": Complaint(3.5, 0.55, 0.6, 1.5),
    "Altered mental status": Complaint(2.5, 1.05, 0.6, 0.0),
    "Abnormal labs": Complaint(3.0, 0.70, 0.4, 1.0),
    "GI bleed": Complaint(1.8, 0.85, 0.4, 1.5),
    "Seizure": Complaint(1.4, 0.45, -0.3, 1.0),
    "ETOH": Complaint(3.5, -0.20, -0.4, 0.5),
    "SI": Complaint(2.8, 0.15, -0.6, 0.5),
    "Wound eval": Complaint(3.5, -0.15, 0.0, 4.0, fever=0.2),
    "Leg pain": Complaint(7.0, -0.55, 0.0, 6.5),
    'Laceration, 2" long': Complaint(4.0, -1.20, -0.4, 4.0),
    "MVC": Complaint(2.5, -0.35, -0.5, 5.5),
    "Sore throat": Complaint(2.5, -1.10, -0.7, 5.5, fever=0.6),
    "Dysuria": Complaint(2.5, -0.35, 0.0, 4.0, fever=0.3),
    "Rash": Complaint(2.0, -1.00, -0.3, 1.5),
}
